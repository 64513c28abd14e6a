"""Weights & Biases: writes to a run, reads runs back, and notices the user's."""
