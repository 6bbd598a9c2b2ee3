"""Verification runs a tree through the target, and finds the path that it would have sampled."""
