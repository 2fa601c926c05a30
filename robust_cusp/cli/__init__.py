"""The command line. Heavy libraries are imported late, so that --help and typing errors answer at once."""
