"""The host settles how many rows a step's trees get. Only the device knows each one's share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..batch import Layout

_LEAST_SHARE = 0.75  # of the rows wanted, that may be kept in order to fit a smaller graph


class RowLimits(NamedTuple):
    graphs: Sequence[int]  # the tokens of each CUDA graph that serves any batch, ascending
    max_logits: int  # vLLM takes the logits of trees that share their rows all at once
    twins: Sequence[int] = ()  # those graphs that have a faster twin for trees alone


def lay_out(
    num_reqs: int,
    num_tokens: int,  # that are scheduled
    offered: np.ndarray | None,  # [requests]: the nodes that the scheduler has made room for
    mean_nodes: int | None,
    limits: RowLimits,
) -> Layout:
    if offered is None or not (num_trees := int(np.count_nonzero(offered))):
        return Layout(num_reqs)
    nodes = int(offered.sum())
    if mean_nodes:
        wanted, graphs = mean_nodes * num_trees, limits.graphs
        if num_trees == num_reqs and wanted + num_reqs <= max(limits.twins, default=0):
            graphs = limits.twins
        wanted = fill_graph(wanted, num_tokens - nodes, graphs)
        nodes = min(nodes, max(num_trees, wanted), limits.max_logits - num_reqs)
        if not limits.graphs:  # FlashMLA would take trees of uneven counts for prefills
            nodes -= nodes % num_trees
        if nodes < num_trees:  # attention counts on two rows a tree
            return Layout(num_reqs, mean_nodes=mean_nodes)
    return Layout(num_reqs, num_trees, num_trees + nodes, 1 + int(offered.max()), mean_nodes)


def fill_graph(wanted: int, others: int, graphs: Sequence[int]) -> int:
    """The wanted nodes are rounded so that they and the other rows fill a graph."""
    if not graphs or wanted + others > graphs[-1]:
        return wanted
    fits = [size - others for size in graphs if size - others >= _LEAST_SHARE * wanted]
    return min(fits, key=lambda rows: abs(rows - wanted))


def even_shares(offered: np.ndarray, nodes: int) -> np.ndarray:
    """The nodes are dealt to the requests in turn, and none gets more than it has."""
    dealt = np.minimum(offered, np.arange(offered.max() + 1)[:, None]).sum(1)
    rounds = np.searchsorted(dealt, nodes, "right") - 1
    has_more = offered > rounds
    return np.minimum(offered, rounds) + (has_more & (has_more.cumsum() <= nodes - dealt[rounds]))


def groups_of(adapters: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Neighbours with one adapter pool their shares, so the host knows each row's adapter."""
    group = np.cumsum(np.diff(adapters, prepend=adapters[0]) != 0)
    return np.stack([group, np.bincount(group, shares).astype(int)[group]], 1)
