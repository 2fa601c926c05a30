"""Attacks as plain functions of an objective and a ball, and the judge that re-checks them."""
