"""A run from start to finish, and its delivery to sinks. Nothing here knows a tracker by name."""
