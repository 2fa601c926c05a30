"""The only place that assembles a run, for Python callers and the command line alike."""
