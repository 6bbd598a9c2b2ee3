"""A step's draft rows are shared among its requests: the nodes with the best chances get them.

A best-first tree lists its nodes in falling order of their chance, so each request gets a prefix of
its nodes, which is a tree.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv, next_power_of_2


@triton.jit(do_not_specialize=["requests", "width", "budget", "mean"])
def _rank_kernel(
    numbers_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chances_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    requests: tl.tensor,
    width: tl.tensor,
    budget: tl.tensor,
    mean: tl.tensor,
    SIZE: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A node's rank is the number of nodes that beat it. A tie goes to the earlier entry."""
    own = tl.program_id(0) * NODES + tl.arange(0, NODES)
    request, node = own % requests, own // requests + 1
    exists = node <= tl.load(counts_ptr + 3 * request)
    at = tl.load(idx_mapping_ptr + request) * SIZE + node
    chance = tl.load(chances_ptr + at, exists, 0.0)[:, None]

    ahead = tl.zeros([NODES, BLOCK], tl.int32)
    for first in range(0, requests * width, BLOCK):
        other = first + tl.arange(0, BLOCK)
        its_request, its_node = other % requests, other // requests + 1
        its_chance = tl.load(
            chances_ptr + tl.load(idx_mapping_ptr + its_request) * SIZE + its_node,
            its_node <= tl.load(counts_ptr + 3 * its_request),
            -1.0,
        )[None, :]
        if groups_ptr is not None:
            its_group = tl.load(groups_ptr + 2 * its_request)[None, :]
            is_rival = its_group == tl.load(groups_ptr + 2 * request)[:, None]
            its_chance = tl.where(is_rival, its_chance, -1.0)
        is_earlier = other[None, :] < own[:, None]
        ahead += ((its_chance > chance) | ((its_chance == chance) & is_earlier)).to(tl.int32)

    rank = tl.sum(ahead, 1)
    if groups_ptr is not None:
        budget = tl.load(groups_ptr + 2 * request + 1)
    is_taken = exists & (rank < budget)
    tl.store(numbers_ptr + at, 1 + rank * mean // tl.maximum(budget, 1), is_taken)
    tl.atomic_add(counts_ptr + 3 * request + 2, tl.full([NODES], 1, tl.int32), is_taken, "relaxed")


@triton.jit(do_not_specialize=["requests"])
def _starts_kernel(
    query_start_loc_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    requests: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.arange(0, BLOCK)
    exists = request < requests
    others = tl.load(counts_ptr + 3 * request + 1, exists, 0)
    nodes = tl.load(counts_ptr + 3 * request + 2, exists, 0)
    tl.store(query_start_loc_ptr + 1 + request, tl.cumsum(nodes + others, 0), exists)
    tl.store(cu_num_logits_ptr + 1 + request, tl.cumsum(nodes + 1, 0), exists)


def share_rows(
    chances: Tensor,  # [max_num_reqs, size]: that each node is accepted
    idx_mapping: Tensor,  # [requests]
    counts: Tensor,  # [requests, 3]: its nodes, its other rows, and 0, which becomes its share
    width: int,  # the most nodes that a request has
    budget: int,  # at most all the nodes
    mean: int,
    # Written. Each shared-out node's number, had every request `mean` nodes in order of chance.
    numbers: Tensor,  # [max_num_reqs, size]
    query_start_loc: Tensor,  # [requests + 1], written from entry 1 on
    cu_num_logits: Tensor,  # likewise
    groups: Tensor | None = None,  # [requests, 2]: its group, and that one's part of the budget
) -> None:
    requests, size = len(idx_mapping), chances.shape[1]
    nodes, block = (16, 256) if idx_mapping.is_cuda else (256, 256)
    sizes = (requests, width, budget, mean, size, nodes, block)
    _rank_kernel[(cdiv(requests * width, nodes),)](
        numbers, counts, chances, idx_mapping, groups, *sizes
    )
    block = next_power_of_2(len(chances))
    _starts_kernel[(1,)](query_start_loc, cu_num_logits, counts, requests, block)
