"""Any top-k can select for a node as it would for that token without speculation.

A row's scores for its ancestors move to the columns that follow the context, in order of depth. The
top-k then sees the very row that it would see on a plain sequence, so ties fall the same way. The
ids that it picks are mapped back to the nodes' places in the cache.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ..rounding import next_power_of_2
from ..trees import Trees

NO_TREE = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["requests", "first_node"])
def _straighten_kernel(
    scores_ptr: tl.tensor,
    scores_stride: tl.tensor,
    ends_ptr: tl.tensor,
    new_ends_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    requests: tl.tensor,
    first_node: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    PATH: tl.constexpr,
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    row, each = tl.program_id(0), tl.arange(0, REQUESTS)
    request = tl.sum(
        (tl.load(query_start_loc_ptr + 1 + each, each < requests, NO_TREE) <= row).to(tl.int32)
    )
    end, paths_ptr = tl.load(ends_ptr + row), paths_ptr + row * PATH
    tl.store(paths_ptr, NO_TREE)
    if request < requests:
        node = first_node + row - tl.load(query_start_loc_ptr + request)
        tree = tl.load(idx_mapping_ptr + request) * SIZE
        context, other = end - node - 1, tl.arange(0, NODES)
        # A dead row's scores may be anything, so it selects nothing. Dummy runs can be too short.
        is_live = ((node == 0) | (tl.load(tokens_ptr + tree + node) >= 0)) & (context >= 0)
        word = tl.load(ancestors_ptr + (tree + node) * WORDS + other // 32, other <= node, 0)
        on_path = is_live & ((word >> (other % 32)) & 1 != 0)
        depth = tl.cumsum(on_path.to(tl.int32), 0) - 1
        on_path &= depth < PATH
        scores_ptr += row.to(tl.int64) * scores_stride + context
        scores = tl.load(scores_ptr + other, on_path)
        tl.debug_barrier()
        tl.store(scores_ptr + depth, scores, on_path)
        tl.store(paths_ptr + depth, context + other, on_path)
        end = tl.where(is_live, context + tl.sum(on_path.to(tl.int32)), 0)
    tl.store(new_ends_ptr + row, end)


@triton.jit
def _map_back_kernel(
    ids_ptr: tl.tensor,
    ids_stride: tl.tensor,
    paths_ptr: tl.tensor,
    K: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ids_ptr += row * ids_stride + column
    ids, root = tl.load(ids_ptr, column < K, -1), tl.load(paths_ptr + row * PATH)
    tl.store(ids_ptr, tl.load(paths_ptr + row * PATH + (ids - root), ids > root), ids > root)


def select_on_paths(
    top_k: Callable[..., None],  # as vLLM's indexer calls it in a decode step
    scores: Tensor,  # [rows, columns], of the context and then of every node up to the row's own
    ends: Tensor,  # [rows, 1]: the columns that hold scores
    ids: Tensor,  # [rows, k], written; -1 for none
    longest: int,  # a bound on the ends
    query_start_loc: Tensor,  # [requests + 1], of those with trees, which come first
    trees: Trees,
    first_node: int = 0,  # of each request's first row. A drafter's earlier nodes are in the cache.
) -> None:
    assert scores.stride(1) == 1 and ends.is_contiguous() and ends.numel() == len(scores)
    new_ends, paths = ends.new_empty(ends.shape), ends.new_empty(len(scores), trees.max_depth + 1)
    _straighten_kernel[(len(scores),)](
        scores,
        scores.stride(0),
        ends,
        new_ends,
        paths,
        query_start_loc,
        len(query_start_loc) - 1,
        first_node,
        trees.idx_mapping,
        trees.tokens,
        trees.ancestors,
        SIZE=trees.size,
        WORDS=trees.ancestors.shape[2],
        PATH=paths.shape[1],
        NODES=next_power_of_2(trees.size),
        REQUESTS=next_power_of_2(len(trees.idx_mapping)),
        num_warps=1,
    )
    top_k(scores, new_ends, 1, ids, ids.shape[1], longest)
    map_back(ids, paths)


def map_back(ids: Tensor, paths: Tensor) -> None:
    """Positions become places in the cache. `paths` has those of each row's path, by depth."""
    k = ids.shape[1]
    sizes = (k, paths.shape[1], next_power_of_2(k))
    _map_back_kernel[(len(paths),)](ids, ids.stride(0), paths, *sizes)
