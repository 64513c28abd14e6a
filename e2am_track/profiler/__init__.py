"""Counts a job's work: steps, samples, tokens, FLOPs and bit-operations. Importing this loads no framework."""
