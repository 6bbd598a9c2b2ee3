"""In a tree's causal convolution, a node's window holds its ancestors, and then the context."""

import triton
import triton.language as tl
from torch import Tensor

from ...trees import Trees
from ..rows import TreeRows
from .tensors import Convolution


@triton.jit(do_not_specialize=["table_stride", "block_size"])
def _convolve_kernel(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    windows_ptr: tl.tensor,
    windows_stride: tl.tensor,
    spare_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    start = tl.load(query_start_loc_ptr + request).to(tl.int64)
    rows = tl.load(query_start_loc_ptr + request + 1) - start
    if tl.program_id(1) * BLOCK_NODES >= rows:
        return
    length, tree = tl.load(seq_lens_ptr + request), tl.load(idx_mapping_ptr + request) * SIZE
    block = tl.load(table_ptr + request * table_stride + (length - 1) // block_size).to(tl.int64)
    node = (tl.program_id(1) * BLOCK_NODES + tl.arange(0, BLOCK_NODES))[:, None]
    channel = (tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    has_node, has_channel = node < rows, channel < CHANNELS
    exists = has_node & has_channel
    inputs = inputs_ptr + start * inputs_stride + channel
    after_window = windows_ptr + block * windows_stride + (WIDTH - 1) * CHANNELS + channel

    own = tl.load(inputs + node * inputs_stride, exists, 0)
    tl.store(after_window + node * CHANNELS, own, exists & (node < SIZE - 1) & (block > 0))
    spare = spare_ptr + start // SIZE * CHANNELS + channel + 0 * node
    tl.store(spare, own, exists & (node == SIZE - 1))

    weights = weight_ptr + channel * WIDTH + WIDTH - 1
    total = own.to(tl.float32) * tl.load(weights, has_channel, 0).to(tl.float32)
    # A dead row may hold anything, and the scan multiplies it by zero.
    is_live = (node == 0) | (tl.load(tokens_ptr + tree + node, has_node, -1) >= 0)
    above = node  # past the root it counts down from -1, into the window
    for back in tl.static_range(1, WIDTH):
        parent = tl.load(parents_ptr + tree + above, has_node & (above > 0), 0)
        above = tl.where(above > 0, parent, above - 1)
        is_live &= tl.load(tokens_ptr + tree + above, has_node & (above > 0), 0) >= 0
        value = tl.load(inputs + above * inputs_stride, exists & (above >= 0), 0).to(tl.float32)
        in_window = exists & (above < 0) & (length > rows)
        value += tl.load(after_window + above * CHANNELS, in_window, 0).to(tl.float32)
        total += value * tl.load(weights - back, has_channel, 0).to(tl.float32)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, has_channel, 0).to(tl.float32)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(out_ptr + (start + node) * CHANNELS + channel, tl.where(is_live, total, 0), exists)


def convolve(inputs: Tensor, layer: Convolution, rows: TreeRows, trees: Trees) -> Tensor:
    """Input and output are [rows, channels]. The inputs are recorded, and no window moves."""
    channels, width = layer.weight.shape
    assert inputs.stride(1) == 1 and layer.windows.stride()[1:] == (channels, 1)
    out = inputs.new_empty(inputs.shape)
    tile = (16, 256)
    if not inputs.is_cuda:
        tile = (triton.next_power_of_2(rows.max_query_len), triton.next_power_of_2(channels))
    grid = (
        len(rows.seq_lens),
        triton.cdiv(rows.max_query_len, tile[0]),
        triton.cdiv(channels, tile[1]),
    )
    _convolve_kernel[grid](
        inputs,
        inputs.stride(0),
        out,
        layer.weight,
        layer.bias,
        layer.windows,
        layer.windows.stride(0),
        layer.spare,
        rows.query_start_loc,
        rows.seq_lens,
        rows.block_table,
        rows.block_table.stride(0),
        rows.block_size,
        trees.idx_mapping,
        trees.parents,
        trees.tokens,
        trees.size,
        channels,
        width,
        layer.has_silu,
        *tile,
        num_warps=8,
    )
    return out
