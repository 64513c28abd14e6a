"""The ways in: `monitor`, `autolog`, and thin adapters for training frameworks."""
