"""Attacks that only query the model."""
