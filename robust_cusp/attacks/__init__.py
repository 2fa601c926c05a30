"""Attacks as plain functions of an objective and a region, and the judge that re-checks them."""
