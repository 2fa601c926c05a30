"""The options of a run, checked without importing anything heavy."""
