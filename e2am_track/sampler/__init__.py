"""Reads the sensors, on one thread for all runs, and turns readings into this job's energy."""
