"""A plan shares tree attention out among a fixed number of programs, by counts on the device.

A CUDA graph that serves any batch of so many tokens cannot know how many trees there will be, nor
their sizes. So one small kernel lists each program's work, and every layer reads that list.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...rounding import next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .splits import MAX_SPLITS


class WorkList(NamedTuple):
    work: Tensor  # [programs, 4]: a request, its tile, a split, and the splits. Request -1 idles.
    totals: Tensor  # [2]: the splits, and the rows of all trees


@triton.jit(do_not_specialize=["programs", "places", "requests"])
def _plan_kernel(
    work_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    count_ptr: tl.tensor,  # or None for all requests
    requests: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    programs: tl.tensor,
    places: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    request, count = tl.arange(0, REQUESTS), requests
    if count_ptr is not None:
        count = tl.load(count_ptr)
    starts_at = query_start_loc_ptr + request
    rows = tl.load(starts_at + 1, request < count, 0) - tl.load(starts_at, request < count, 0)
    tiles = tl.cdiv(rows * GROUP, BLOCK_Q)
    total = tl.sum(tiles, 0)
    splits = tl.minimum(tl.maximum(places // tl.maximum(total, 1), 1), MAX_SPLITS)
    own = work_ptr + 4 * splits * (tl.cumsum(tiles, 0) - tiles)
    for part in range(tl.max(tiles, 0) * splits):
        at, exists = own + 4 * part, part // splits < tiles
        tl.store(at, request, exists)
        tl.store(at + 1, part // splits, exists)
        tl.store(at + 2, part % splits, exists)
        tl.store(at + 3, splits, exists)
    for first in range(total * splits, programs, REQUESTS):
        tl.store(work_ptr + 4 * (first + request), -1, first + request < programs)
    tl.store(totals_ptr, splits)
    tl.store(totals_ptr + 1, tl.sum(rows, 0))


def make_plan(
    rows: TreeRows,  # its tokens are those of the whole batch
    trees: Trees,
    group: int,  # query heads for each KV head
    tile: int,  # queries
    places: int,  # programs for each KV head that fill the GPU
) -> WorkList:
    """The work is that of the trees, which have at least two rows each, or of all requests."""
    starts, tokens, requests = rows.query_start_loc, rows.num_tokens, len(rows.query_start_loc) - 1
    count, most = (None, tokens) if rows.has_sequences else (trees.num_trees, tokens // 2)
    programs = max(places, min(requests, most) + tokens * group // tile)
    plan = WorkList(starts.new_empty(programs, 4), starts.new_empty(2))
    constants = (group, tile, MAX_SPLITS, max(32, next_power_of_2(len(trees.idx_mapping))))
    _plan_kernel[(1,)](*plan, count, requests, starts, programs, places, *constants)
    return plan
