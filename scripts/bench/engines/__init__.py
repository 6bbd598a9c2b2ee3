"""This package starts and drives the offline engines of `step` and `acceptance`."""
