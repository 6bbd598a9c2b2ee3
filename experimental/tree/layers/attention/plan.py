"""A plan shares tree attention out among a fixed number of programs, by counts on the device.

A CUDA graph that serves any batch of so many tokens cannot know how many trees there will be, nor
their sizes and contexts. So one small kernel lists each program's work, and every layer reads that
list. A request with a long context is split further than the rest, or they would all wait for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...rounding import next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .backend import LayerSpec
from .splits import MAX_SPLITS


class WorkList(NamedTuple):
    """An entry of the output has its first part at `entry * splits + offset`."""

    # [programs, 5]: a request, its tile, a split, its splits and its offset. Request -1 idles.
    work: Tensor
    merges: Tensor  # [rows, 3]: a row that is split, its splits and its offset
    num_merges: Tensor  # [1]


@triton.jit
def _starts(sizes: tl.tensor) -> tl.tensor:
    return tl.cumsum(sizes, 0) - sizes


@triton.jit(do_not_specialize=["programs", "places", "requests"])
def _plan_kernel(
    work_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    num_merges_ptr: tl.tensor,
    count_ptr: tl.tensor,  # or None for all requests
    requests: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    programs: tl.tensor,
    places: tl.tensor,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    request, count = tl.arange(0, REQUESTS), requests
    if count_ptr is not None:
        count = tl.load(count_ptr)
    start = tl.load(query_start_loc_ptr + request, request < count, 0)
    rows = tl.load(query_start_loc_ptr + request + 1, request < count, 0) - start
    keys = tl.load(seq_lens_ptr + request, rows > 0, 0).to(tl.float32)
    if REACH > 0:
        keys = tl.minimum(keys, REACH)
    tiles = tl.cdiv(rows * GROUP, BLOCK_Q)
    # Either way of splitting fills the GPU at most once, even where the division rounds up.
    evenly = places // tl.maximum(tl.sum(tiles, 0), 1)
    by_keys = (keys * places / (tl.sum(tiles * keys, 0) * 1.001 + 1)).to(tl.int32)
    splits = tl.minimum(tl.maximum(tl.maximum(evenly, by_keys), 1), MAX_SPLITS)
    is_split = splits > 1
    split_rows, split_programs = tl.where(is_split, rows, 0), tl.where(is_split, tiles * splits, 0)
    offset = (_starts(split_rows * splits) - start * splits) * HEADS

    # The requests that are split come first, since their programs run longest.
    after_those = tl.sum(split_programs, 0) + _starts(tl.where(is_split, 0, tiles))
    own = work_ptr + 5 * tl.where(is_split, _starts(split_programs), after_those)
    for part in range(tl.max(tiles * splits, 0)):
        at, exists = own + 5 * part, part < tiles * splits
        tl.store(at, request, exists)
        tl.store(at + 1, part // splits, exists)
        tl.store(at + 2, part % splits, exists)
        tl.store(at + 3, splits, exists)
        tl.store(at + 4, offset, exists)
    for first in range(tl.sum(tiles * splits, 0), programs, REQUESTS):
        tl.store(work_ptr + 5 * (first + request), -1, first + request < programs)

    own = merges_ptr + 3 * _starts(split_rows)
    for row in range(tl.max(split_rows, 0)):
        tl.store(own + 3 * row, start + row, row < split_rows)
        tl.store(own + 3 * row + 1, splits, row < split_rows)
        tl.store(own + 3 * row + 2, offset, row < split_rows)
    tl.store(num_merges_ptr, tl.sum(split_rows, 0))


def most_parts(spec: LayerSpec, tile: int, places: int) -> int:
    return max(1, 2 * places * tile * spec.num_kv_heads)


def make_plan(
    rows: TreeRows,  # its tokens are those of the whole batch
    trees: Trees,
    spec: LayerSpec,
    tile: int,  # queries
    places: int,  # programs for each KV head that fill the GPU
) -> WorkList:
    """The work is that of the trees, which have at least two rows each, or of all requests."""
    starts, tokens, requests = rows.query_start_loc, rows.num_tokens, len(rows.query_start_loc) - 1
    count, most = (None, tokens) if rows.has_sequences else (trees.num_trees, tokens // 2)
    programs = places + max(places, min(requests, most) + tokens * spec.group // tile)
    merges = max(1, min(tokens, places // 2 * tile // spec.group))
    plan = WorkList(starts.new_empty(programs, 5), starts.new_empty(merges, 3), starts.new_empty(1))
    _plan_kernel[(1,)](
        *plan,
        *(count, requests, starts, rows.seq_lens, programs, places),
        *(spec.sliding_window or spec.chunk_size or 0, spec.num_heads, spec.group, tile),
        *(MAX_SPLITS, max(32, next_power_of_2(len(trees.idx_mapping)))),
    )
    return plan
