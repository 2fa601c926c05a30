"""One module for each experiment. They return tables and write no files."""
