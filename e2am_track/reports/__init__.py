"""Documents in, files out: a run's page and plots, advice, and the views across runs."""
