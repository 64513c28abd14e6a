"""The stored form of a run: its journal, and the document worked out from it."""
