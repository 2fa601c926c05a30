"""Findings, figures and pages, drawn from a run's tables without torch."""
