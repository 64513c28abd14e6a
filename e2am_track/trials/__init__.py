"""Short measured trials of a model file: `e2am benchmark` and `e2am optimize --measure`."""
