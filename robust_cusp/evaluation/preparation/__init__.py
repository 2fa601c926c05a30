"""Making a model and its data ready for a sweep."""
