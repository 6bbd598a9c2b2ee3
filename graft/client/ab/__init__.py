"""Paired comparisons of two configurations: `graft ab` and `graft tune`."""
