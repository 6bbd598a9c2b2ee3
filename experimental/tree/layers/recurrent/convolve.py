"""In a causal convolution, a row's window holds its ancestors, and then the context.

Which rows those are is the same in every layer, so one kernel lists them for the whole pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .tensors import Convolution

_NOTHING = tl.constexpr(-(2**30))
_LANES = 128  # rows at once. Each program reads its weights once, for all of its rows.


@triton.jit(do_not_specialize=["table_stride", "block_size", "requests", "num_tokens"])
def _taps_kernel(
    taps_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    requests: tl.tensor,
    num_tokens: tl.tensor,
    num_trees_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    REQUESTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, each = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, REQUESTS)
    ends = tl.load(query_start_loc_ptr + 1 + each, each < requests, 2**31 - 1)
    request = tl.sum((ends[None, :] <= row[:, None]).to(tl.int32), 1)
    is_real, is_node = request < requests, request < tl.load(num_trees_ptr)
    start = tl.load(query_start_loc_ptr + request, is_real, 0)
    rows = tl.load(query_start_loc_ptr + request + 1, is_real, 0) - start
    length = tl.load(seq_lens_ptr + request, is_real, 1)
    block = tl.load(table_ptr + request * table_stride + (length - 1) // block_size, is_real, 0)
    tree = tl.load(idx_mapping_ptr + request, is_node, 0) * SIZE

    taps, exists = taps_ptr + row * (2 + WIDTH), row < num_tokens
    above, is_live = row - start, is_real  # past the root it counts down from -1, into the window
    for back in tl.static_range(1, WIDTH + 1):
        is_draft = is_node & (above > 0)
        is_live &= tl.load(tokens_ptr + tree + above, is_draft, 0) >= 0
        above = tl.where(is_draft, tl.load(parents_ptr + tree + above, is_draft, 0), above - 1)
        if back < WIDTH:
            in_window = tl.where(length > rows, above, _NOTHING)
            tap = tl.where(above >= 0, start + above, in_window)
            tl.store(taps + 2 + back, tl.where(is_real, tap, _NOTHING), exists)
    tl.store(taps, block, exists)
    tl.store(taps + 1, tl.where(is_node & is_live, row - start, -1), exists)
    tl.store(taps + 2, tl.where(is_live, row, _NOTHING), exists)


def list_taps(rows: TreeRows, trees: Trees, width: int) -> Tensor:
    """The result is [rows, 2 + W]: a row's block, its node, and its inputs from its own back.

    An input is a row, or a negative place in the block's window, or nothing. A dead or padded row
    has no input of its own, and only a tree's live rows have a node.
    """
    taps = rows.seq_lens.new_empty(rows.num_tokens, 2 + width)
    tile = 8 if taps.is_cuda else 256
    _taps_kernel[(cdiv(rows.num_tokens, tile),)](
        taps,
        rows.query_start_loc,
        rows.seq_lens,
        rows.block_table,
        rows.block_table.stride(0),
        rows.block_size,
        len(rows.seq_lens),
        rows.num_tokens,
        trees.num_trees,
        trees.idx_mapping,
        trees.parents,
        trees.tokens,
        trees.size,
        width,
        max(32, next_power_of_2(len(trees.parents))),
        tile,
    )
    return taps


@triton.jit(do_not_specialize=["num_tokens"])
def _convolve_kernel(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    windows_ptr: tl.tensor,
    windows_stride: tl.tensor,
    spare_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    num_tokens: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    has_channel = channel < CHANNELS
    weights: tl.tuple = ()
    for back in tl.static_range(WIDTH):
        weight = tl.load(weight_ptr + channel * WIDTH + WIDTH - 1 - back, has_channel, 0)
        weights = weights + (weight.to(tl.float32),)  # noqa: RUF005  (Triton cannot unpack)

    stride = tl.num_programs(0) * BLOCK_ROWS
    for first in range(tl.program_id(0) * BLOCK_ROWS, num_tokens, stride):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None].to(tl.int64)
        taps, has_row = taps_ptr + row * (2 + WIDTH), row < num_tokens
        block, node = tl.load(taps, has_row, 0).to(tl.int64), tl.load(taps + 1, has_row, -1)
        after_window = windows_ptr + block * windows_stride + (WIDTH - 1) * CHANNELS + channel
        own = tl.load(inputs_ptr + row * inputs_stride + channel, has_row & has_channel, 0)
        total = own.to(tl.float32) * weights[0]
        for back in tl.static_range(1, WIDTH):
            tap = tl.load(taps + 2 + back, has_row, _NOTHING).to(tl.int64)
            value = tl.load(inputs_ptr + tap * inputs_stride + channel, (tap >= 0) & has_channel, 0)
            in_window = (tap < 0) & (tap > -WIDTH) & has_channel
            earlier = tl.load(after_window + tap * CHANNELS, in_window, 0)
            total += (value.to(tl.float32) + earlier.to(tl.float32)) * weights[back]
        if bias_ptr is not None:
            total += tl.load(bias_ptr + channel, has_channel, 0).to(tl.float32)
        if HAS_SILU:
            total *= tl.sigmoid(total)
        # A dead row may hold anything, and the scan multiplies it by zero.
        total = tl.where(tl.load(taps + 2, has_row, _NOTHING) >= 0, total, 0)
        tl.store(out_ptr + row * CHANNELS + channel, total, has_row & has_channel)

        is_recorded = (node >= 0) & (block > 0) & has_channel
        tl.store(after_window + node * CHANNELS, own, is_recorded & (node < SIZE - 1))
        spare = spare_ptr + (row - node) // SIZE * CHANNELS + channel
        tl.store(spare, own, is_recorded & (node == SIZE - 1))


def convolve(inputs: Tensor, layer: Convolution, taps: Tensor, trees: Trees) -> Tensor:
    """Input and output are [rows, channels]. Nodes' inputs are recorded, and no window moves."""
    channels, width = layer.weight.shape
    assert inputs.stride(1) == 1 and layer.windows.stride()[1:] == (channels, 1)
    assert taps.shape == (len(inputs), 2 + width)
    out = inputs.new_empty(inputs.shape)
    tile = (1, 1024)
    if not inputs.is_cuda:
        tile = (min(256, next_power_of_2(len(taps))), next_power_of_2(channels))
    _convolve_kernel[(min(_LANES, cdiv(len(taps), tile[0])), cdiv(channels, tile[1]))](
        inputs,
        inputs.stride(0),
        out,
        layer.weight,
        layer.bias,
        layer.windows,
        layer.windows.stride(0),
        layer.spare,
        taps,
        len(taps),
        trees.size,
        channels,
        width,
        layer.has_silu,
        *tile,
    )
    return out
