"""Uncertainty scores. Larger always means more suspicious."""
