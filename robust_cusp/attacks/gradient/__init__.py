"""Attacks that follow the gradient."""
