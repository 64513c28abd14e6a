"""The sinks, and reading runs back: one folder for each tracker."""
