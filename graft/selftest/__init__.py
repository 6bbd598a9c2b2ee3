"""`graft selftest` checks the kernels and tiny engines on the card at hand, with no download."""
