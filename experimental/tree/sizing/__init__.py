"""Chooses how many nodes each step has, from what trees gain and what steps cost."""

IS_RAGGED = "is_ragged"  # in a worker's report: it can verify trees of unequal sizes
MEAN_NODES = "mean_nodes"  # in a step's notes: the trees that it drafts are to be cut to this mean

_ROOM = 4  # times the mean rows, that one request's tree may take


def room_for(mean: int) -> int:
    """The most nodes of one tree, in a step of unequal trees with that mean."""
    return _ROOM * (mean + 1) - 1
