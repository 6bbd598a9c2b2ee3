"""Runs a tree through the target, and finds the path that the target would have sampled."""
