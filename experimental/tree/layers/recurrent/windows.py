"""A request with no tree keeps all of its rows, so its window moves in the forward pass."""

import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from .sequences import Sequences, locate, rows_of
from .tensors import Convolution

_LANES = 16  # requests at once


@triton.jit
def _window_at(
    end: tl.tensor, inputs: tl.tuple, window: tl.tuple, tap: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The W - 1 inputs before a request's row `end` are loaded as [taps, channels]."""
    inputs_ptr, stride, exists = inputs
    window_ptr, channels, has_context = window
    row = end - (WIDTH - 1) + tap
    new = tl.load(inputs_ptr + row.to(tl.int64) * stride, exists & (row >= 0), 0)
    old = tl.load(window_ptr + (end + tap) * channels, exists & (row < 0) & has_context, 0)
    return tl.where(row >= 0, new.to(old.dtype), old)


@triton.jit(do_not_specialize=["requests"])
def _move_kernel(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    windows_ptr: tl.tensor,
    windows_stride: tl.tensor,
    num_trees_ptr: tl.tensor,
    batch: tl.tuple,
    requests: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tap = tl.arange(0, TAPS)[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    exists = (tap < WIDTH - 1) & (channel < CHANNELS)
    request = tl.load(num_trees_ptr) + tl.program_id(0)
    while rows_of(batch, request, requests) > 0:
        start, rows, has_context, block, checkpoint, its_block = locate(batch, request)
        inputs = (inputs_ptr + start * inputs_stride + channel, inputs_stride, exists)
        window = (windows_ptr + block * windows_stride + channel, CHANNELS, has_context)
        last = _window_at(rows, inputs, window, tap, WIDTH)
        earlier = _window_at(checkpoint, inputs, window, tap, WIDTH)
        tl.debug_barrier()  # the new window may hold part of the old one
        places = windows_ptr + tap * CHANNELS + channel
        tl.store(places + its_block * windows_stride, earlier, exists & (its_block > 0))
        tl.store(places + block * windows_stride, last, exists & (block > 0))
        request += tl.num_programs(0)


def move_windows(inputs: Tensor, layer: Convolution, batch: Sequences, trees: Trees) -> None:
    """The inputs are [rows, channels]. `convolve` must have read the old windows."""
    channels, width = layer.weight.shape
    lanes, block = (_LANES, 512) if inputs.is_cuda else (2, next_power_of_2(channels))
    _move_kernel[(lanes, cdiv(channels, block))](
        inputs,
        inputs.stride(0),
        layer.windows,
        layer.windows.stride(0),
        trees.num_trees,
        *batch.arguments(),
        channels,
        width,
        next_power_of_2(width - 1),
        block,
    )
