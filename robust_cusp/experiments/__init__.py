"""Evaluations that return tables and write no files."""
