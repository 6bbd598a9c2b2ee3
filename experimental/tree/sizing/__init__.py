"""Chooses how many nodes each step has, from what trees gain and what steps cost."""

IS_RAGGED = "is_ragged"  # in a worker's report: it can verify trees of unequal sizes
MEAN_NODES = "mean_nodes"  # in a step's notes: the trees that it drafts are to be cut to this mean
