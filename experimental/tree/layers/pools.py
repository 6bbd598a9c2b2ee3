"""A pooled indexer scores one key for each pool of P tokens, and keeps the last tokens in a ring.

A pool that ends inside a tree belongs to one path. So each node that ends a pool gets that pool's
key, from its ancestors and the ring, and its descendants score that key. The commit then gives the
accepted path to the indexer's own update, as a chain.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..batch import TreeBatch
from ..rounding import next_power_of_2
from ..trees import Trees
from .sparse import NO_TREE


class PoolCache(NamedTuple):
    """The commit needs what the forward pass records here."""

    size: int  # P
    ring: Tensor  # [blocks, 2, tokens, head size]: keys and gates, at their positions' remainders
    pools_per_page: int
    recorded: Tensor  # [rows, 2, head size]: each node's key and gate
    # [rows, 3], by a chain's rows: the position, its pool's slot or -1, and a slot of the ring
    places: Tensor


class Paths(NamedTuple):
    """Each row of a step has these. A dead node has a length of 0."""

    members: Tensor  # [2, rows, P, head size]: the keys and gates of the pool that the row ends
    places: Tensor  # [rows, max depth + 1]: the places of its path in the cache, by depth
    lengths: Tensor  # [rows]: tokens, up to its own
    ends: Tensor  # [rows, 1]: whole pools among those


@triton.jit(do_not_specialize=["requests", "table_stride"])
def _follow_kernel(
    members: tl.tuple,
    paths_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    new_ends_ptr: tl.tensor,
    recorded_ptr: tl.tensor,
    places_ptr: tl.tensor,
    inputs: tl.tuple,  # the keys and the gates
    input_strides: tl.tuple,
    ring_ptr: tl.tensor,
    ring_strides: tl.tuple,
    ring_slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    requests: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    POOL: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    PATH: tl.constexpr,
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, REQUESTS)
    row_ends = tl.load(query_start_loc_ptr + 1 + each, each < requests, NO_TREE)
    request = tl.sum((row_ends <= row).to(tl.int32))
    length, end = tl.load(positions_ptr + row).to(tl.int32) + 1, tl.load(ends_ptr + row)
    tl.store(paths_ptr + row * PATH, NO_TREE)
    if request < requests:
        start = tl.load(query_start_loc_ptr + request)
        node, context = (row - start).to(tl.int32), tl.load(positions_ptr + start).to(tl.int32)
        tree, other = tl.load(idx_mapping_ptr + request) * SIZE, tl.arange(0, NODES)
        is_live = (node == 0) | (tl.load(tokens_ptr + tree + node) >= 0)
        word = tl.load(ancestors_ptr + (tree + node) * WORDS + other // 32, other <= node, 0)
        on_path = is_live & ((word >> (other % 32)) & 1 != 0)
        depth = tl.cumsum(on_path.to(tl.int32), 0) - 1
        on_path &= depth < PATH
        tl.store(paths_ptr + row * PATH + depth, context + other, on_path)
        # A dummy run's positions and lengths need not agree.
        length = tl.where(is_live, context + tl.sum(on_path.to(tl.int32)), 0)
        end = tl.minimum(end, length // POOL)

        ring_slot, linear = tl.load(ring_slots_ptr + start), context + node
        ends_pool = (linear % POOL == POOL - 1) & (linear // POOL < tl.load(ends_ptr + row))
        page = tl.load(table_ptr + row * table_stride + linear // POOL // PAGE, ends_pool, 0)
        tl.store(places_ptr + 3 * row, linear)
        pool_slot = page.to(tl.int64) * PAGE + linear // POOL % PAGE
        tl.store(places_ptr + 3 * row + 1, tl.where(ends_pool, pool_slot, -1))
        tl.store(places_ptr + 3 * row + 2, ring_slot)

        member, column = tl.arange(0, POOL), tl.arange(0, HEAD)[None, :]
        position = length - POOL + member
        is_there = on_path[None, :] & (depth[None, :] == (position - context)[:, None])
        source = (start + tl.sum(tl.where(is_there, other[None, :], 0), 1)).to(tl.int64)[:, None]
        is_needed = (length > 0) & (length % POOL == 0)
        is_node = (position >= context)[:, None]
        in_ring = ring_ptr + tl.maximum(ring_slot, 0).to(tl.int64) // RING * ring_strides[0]
        in_ring += (position % RING)[:, None] * HEAD + column
        for part in tl.static_range(2):
            own = tl.load(inputs[part] + row * input_strides[part] + column)
            tl.store(recorded_ptr + (2 * row + part) * HEAD + column, own)
            new = tl.load(inputs[part] + source * input_strides[part] + column, is_needed & is_node)
            old = tl.load(in_ring + part * ring_strides[1], is_needed & ~is_node)
            place = members[part] + (row * POOL + member[:, None]) * HEAD + column
            tl.store(place, tl.where(is_node, new, old), is_needed)
    tl.store(lengths_ptr + row, length)
    tl.store(new_ends_ptr + row, end)


def follow_paths(
    cache: PoolCache,
    keys: Tensor,  # [rows or more, head size]
    gates: Tensor,
    positions: Tensor,  # [rows or more], by depth
    ring_slots: Tensor,  # [rows or more]
    ends: Tensor,  # [rows, 1]: each row's whole pools, if the rows were a chain
    block_table: Tensor,  # [rows, pages]
    query_start_loc: Tensor,  # [requests + 1], of those with trees, which come first
    trees: Trees,
) -> Paths:
    rows, head_size = len(ends), keys.shape[1]
    assert ends.is_contiguous() and keys.stride(1) == gates.stride(1) == 1
    paths = Paths(
        keys.new_empty(2, rows, cache.size, head_size),
        ends.new_empty(rows, trees.max_depth + 1),
        ends.new_empty(rows),
        torch.empty_like(ends),
    )
    _follow_kernel[(rows,)](
        *(tuple(paths.members), paths.places, paths.lengths, paths.ends),
        *(cache.recorded, cache.places, (keys, gates), (keys.stride(0), gates.stride(0))),
        *(cache.ring, cache.ring.stride()[:2], ring_slots, positions, ends),
        *(block_table, block_table.stride(0), query_start_loc, len(query_start_loc) - 1),
        *(trees.idx_mapping, trees.tokens, trees.ancestors),
        POOL=cache.size,
        RING=cache.ring.shape[2],
        PAGE=cache.pools_per_page,
        HEAD=head_size,
        SIZE=trees.size,
        WORDS=trees.ancestors.shape[2],
        PATH=trees.max_depth + 1,
        NODES=next_power_of_2(trees.size),
        REQUESTS=next_power_of_2(len(trees.idx_mapping)),
    )
    return paths


@triton.jit
def _score_kernel(
    scores_ptr: tl.tensor,
    scores_stride: tl.tensor,
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    places_ptr: tl.tensor,
    POOL: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    context = tl.load(paths_ptr + row * PATH)
    head, column = tl.arange(0, BLOCK_HEADS), tl.arange(0, HEAD)
    for pool in range(context // POOL, tl.load(ends_ptr + row)):  # none in a row with no tree
        place = tl.load(paths_ptr + row * PATH + pool * POOL + POOL - 1 - context)
        source = row + place - tl.load(places_ptr + 3 * row)
        key = tl.load(pooled_ptr + source * HEAD + column).to(tl.float32)
        own = row * HEADS + tl.minimum(head, HEADS - 1)
        queries = tl.load(queries_ptr + own[:, None] * HEAD + column[None, :]).to(tl.float32)
        by_head = tl.maximum(tl.sum(queries * key[None, :], 1), 0)
        score = tl.sum(by_head * tl.load(weights_ptr + own, head < HEADS, 0), 0)
        tl.store(scores_ptr + row * scores_stride + pool, score * tl.load(scales_ptr + source))


def score_pools(
    scores: Tensor,  # [rows, pools]. Those of the pools that end inside a tree are written.
    queries: Tensor,  # [rows or more, heads, head size]
    weights: Tensor,  # [rows or more, heads]
    pooled: Tensor,  # [rows, head size]: the key of the pool that each row ends
    scales: Tensor,  # [rows], of those
    paths: Paths,
    cache: PoolCache,
) -> None:
    assert queries.is_contiguous() and weights.is_contiguous() and scores.stride(1) == 1
    _, heads, head_size = queries.shape
    _score_kernel[(len(scores),)](
        *(scores, scores.stride(0), queries, weights, pooled, scales),
        *(paths.places, paths.ends, cache.places),
        *(cache.size, heads, head_size, paths.places.shape[1], next_power_of_2(heads)),
    )


class Chains(NamedTuple):
    """Each is [requests, max depth + 1, ...]. Past a path's end, all but the first two are -1."""

    keys: Tensor
    gates: Tensor
    positions: Tensor
    pool_slots: Tensor
    ring_slots: Tensor


@triton.jit
def _chains_kernel(
    chains: tl.tuple,
    recorded_ptr: tl.tensor,
    places_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    HEAD: tl.constexpr,
    PATH: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    request, depth, column = tl.program_id(0), tl.arange(0, NODES), tl.arange(0, HEAD)[None, :]
    start = tl.load(query_start_loc_ptr + request).to(tl.int64)
    is_kept = depth < tl.maximum(tl.load(lengths_ptr + request), 1)
    path_at = paths_ptr + tl.load(idx_mapping_ptr + request) * PATH + depth
    row, entry = start + tl.load(path_at, is_kept & (depth > 0), 0), request * PATH + depth
    for part in tl.static_range(2):
        values = tl.load(recorded_ptr + (2 * row[:, None] + part) * HEAD + column)
        tl.store(chains[part] + entry[:, None] * HEAD + column, values, (depth < PATH)[:, None])
    for part in tl.static_range(3):
        place = tl.load(places_ptr + 3 * (start + depth) + part, is_kept, -1)
        tl.store(chains[2 + part] + entry, place, depth < PATH)
    exists = start + depth < tl.load(query_start_loc_ptr + request + 1)
    tl.store(positions_ptr + start + depth, tl.load(places_ptr + 3 * start) + depth, exists)


def accepted_chains(cache: PoolCache, batch: TreeBatch, lengths: Tensor, trees: Trees) -> Chains:
    """The batch's positions become a chain's too. A drafter's ring takes in its rejected rows."""
    shape, head_size = (batch.layout.num_trees, trees.max_depth + 1), cache.recorded.shape[2]
    values = [cache.recorded.new_empty(*shape, head_size) for _ in range(2)]
    chains = Chains(*values, *(cache.places.new_empty(shape) for _ in range(3)))
    _chains_kernel[shape[:1]](
        *(tuple(chains), cache.recorded, cache.places, batch.positions, batch.query_start_loc),
        *(batch.tree_idx_mapping, lengths, trees.paths),
        *(head_size, shape[1], next_power_of_2(max(trees.size, shape[1]))),
    )
    return chains
