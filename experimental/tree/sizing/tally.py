"""Verified and accepted nodes are counted by node for `Budget`, and in total for /metrics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rounding import next_power_of_2
from ..trees import Trees


@triton.jit(do_not_specialize=["mean"], do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _tally_kernel(
    counts_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    mean: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, index = tl.program_id(0), tl.arange(0, BLOCK)
    rows = tl.load(query_start_loc_ptr + request + 1) - tl.load(query_start_loc_ptr + request)
    is_accepted = index < tl.load(lengths_ptr + request)
    slot = tl.load(idx_mapping_ptr + request)
    node = tl.load(paths_ptr + slot * PATH + index, is_accepted, 0)
    if mean > 0:
        rows, node = mean + 1, tl.load(numbers_ptr + slot * SIZE + node, node > 0, 0)
    one = tl.full([BLOCK], 1, tl.int64)
    tl.atomic_add(counts_ptr + index, one, index < rows, sem="relaxed")
    tl.atomic_add(counts_ptr + SIZE + node, one, is_accepted, sem="relaxed")


def tally(
    counts: Tensor,  # [2, size] of int64, added to: verified, and accepted
    query_start_loc: Tensor,  # [requests + 1]
    idx_mapping: Tensor,  # [requests]
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    trees: Trees,
    # For trees of unequal sizes: `share_rows`'s numbers and mean, by which to count.
    as_equal: tuple[Tensor, int] | None = None,
) -> None:
    _tally_kernel[(len(idx_mapping),)](
        counts,
        query_start_loc,
        idx_mapping,
        lengths,
        trees.paths,
        *as_equal or (trees.parents, 0),
        SIZE=trees.size,
        PATH=trees.max_depth + 1,
        BLOCK=next_power_of_2(trees.size),
        num_warps=1,
    )


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _outcomes_kernel(
    counts_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, node = tl.load(idx_mapping_ptr + tl.program_id(0)), tl.arange(0, BLOCK)
    length = tl.load(lengths_ptr + tl.program_id(0))
    is_live = tl.load(tokens_ptr + slot * SIZE + node, (node > 0) & (node < SIZE), -1) >= 0
    depth = tl.load(depths_ptr + slot * SIZE + node, is_live, 0)
    parent = tl.load(parents_ptr + slot * SIZE + node, is_live, 0)
    # A sibling that was ranked above the accepted node is where a chain would have ended.
    has_rival = is_live & (depth < length)
    accepted = tl.load(paths_ptr + slot * PATH + depth, has_rival, 0)
    is_passed = (node < accepted) & (parent == tl.load(parents_ptr + slot * SIZE + accepted))
    is_rescue = tl.max((has_rival & is_passed).to(tl.int64), 0)
    is_full = (length > 1) & (length - 1 == tl.max(depth, 0))
    tl.atomic_add(counts_ptr, tl.sum(is_live.to(tl.int64), 0), sem="relaxed")
    tl.atomic_add(counts_ptr + 1, is_rescue, sem="relaxed")
    tl.atomic_add(counts_ptr + 2, is_full.to(tl.int64), sem="relaxed")


def tally_outcomes(
    counts: Tensor,  # [3] of int64, added to: live nodes, rescues, and paths of the full depth
    idx_mapping: Tensor,  # [requests]
    lengths: Tensor,  # [requests]: nodes on the path, the root included
    trees: Trees,
) -> None:
    _outcomes_kernel[(len(idx_mapping),)](
        counts,
        idx_mapping,
        lengths,
        trees.paths,
        trees.parents,
        trees.tokens,
        trees.depths,
        SIZE=trees.size,
        PATH=trees.max_depth + 1,
        BLOCK=next_power_of_2(trees.size),
        num_warps=1,
    )


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr", "starts_ptr"])
def _drafts_kernel(
    drafted_ptr: tl.tensor,
    verified_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(idx_mapping_ptr + request)
    tokens = tl.load(drafts_ptr + slot * NODES + node, node < NODES, -1)
    drafted = tl.sum((tokens != -1).to(tl.int64), 0)
    rows = tl.load(starts_ptr + request + 1) - tl.load(starts_ptr + request)
    tl.store(drafted_ptr + request, drafted)
    tl.store(verified_ptr + request, tl.minimum(drafted, rows - 1))


def count_drafts(
    drafts: Tensor,  # [slots, N]: -1 is no draft
    idx_mapping: Tensor,  # [requests], of int64
    cu_num_logits: Tensor,  # [requests + 1]
) -> tuple[Tensor, Tensor]:
    """Each request has so many drafts, and the step has rows for so many of them."""
    counts, nodes = (torch.empty_like(idx_mapping), torch.empty_like(idx_mapping)), drafts.shape[1]
    rows = (drafts, idx_mapping, cu_num_logits)
    _drafts_kernel[(len(idx_mapping),)](*counts, *rows, nodes, next_power_of_2(nodes), num_warps=1)
    return counts
