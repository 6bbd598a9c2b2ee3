"""Sizing chooses how many nodes each step has, from what trees gain and what steps cost."""
