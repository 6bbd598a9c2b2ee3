"""The commit replays each accepted path into the states and windows of many layers at once.

The replay goes token by token in float32, so rounding in the forward pass never reaches a state. If
the path reaches the end of a block, that block gets the state at its end, for the prefix cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from .scan import inverse_length
from .tensors import Convolution, Recurrence

Layer = tuple[Convolution, Recurrence | None, Tensor]  # the last is its group's block table


@dataclass(frozen=True)
class Stack:
    """The layers of a stack differ only in their addresses."""

    first: Layer
    addresses: Tensor  # [layers, 7], in the order of `_tensors`
    alignment: int  # bytes, of them all

    @classmethod
    def all_of(cls, layers: Sequence[Layer]) -> list["Stack"]:
        alike: dict[object, list[Layer]] = {}
        for layer in layers:
            forms = (t if t is None else (t.dtype, t.shape, t.stride()) for t in _tensors(layer))
            alike.setdefault((layer[0].has_silu, layer[1] and layer[1].rule, *forms), []).append(
                layer
            )
        return [cls._of(each) for each in alike.values()]

    @classmethod
    def _of(cls, layers: list[Layer]) -> "Stack":
        addresses = [[0 if t is None else t.data_ptr() for t in _tensors(each)] for each in layers]
        alignment = math.gcd(16, *(address for row in addresses for address in row))
        return cls(layers[0], torch.tensor(addresses).to(layers[0][2].device), alignment)


def _tensors(layer: Layer) -> tuple[Tensor | None, ...]:
    convolution, recurrence, table = layer
    own = (recurrence.states, recurrence.gates) if recurrence else (None, None)
    return table, convolution.windows, convolution.spare, convolution.weight, convolution.bias, *own


@triton.jit
def _own(
    addresses_ptr: tl.tensor, INDEX: tl.constexpr, like_ptr: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """A program finds each tensor of its own layer in the table of addresses."""
    address = tl.load(addresses_ptr + tl.program_id(1) * 7 + INDEX)
    return tl.multiple_of(address.to(like_ptr.dtype), ALIGNMENT)


@triton.jit
def _locate(batch: tl.tuple, table_ptr: tl.tensor, PATH: tl.constexpr) -> tl.tuple:
    (
        query_start_loc_ptr,
        seq_lens_ptr,
        accepted_ptr,
        idx_mapping_ptr,
        paths_ptr,
        table_stride,
        block_size,
    ) = batch
    request = tl.program_id(0)
    start, length = tl.load(query_start_loc_ptr + request), tl.load(seq_lens_ptr + request)
    context = length - (tl.load(query_start_loc_ptr + request + 1) - start)
    table_ptr += request * table_stride
    return (
        start.to(tl.int64),
        paths_ptr + tl.load(idx_mapping_ptr + request) * PATH,
        tl.maximum(tl.load(accepted_ptr + request), 1),
        context > 0,
        tl.load(table_ptr + (length - 1) // block_size).to(tl.int64),
        tl.load(table_ptr + context // block_size).to(tl.int64),  # the block that the root is in
        block_size - context % block_size,  # the tokens that fill it
    )


@triton.jit
def _inputs(
    recorded: tl.tuple,
    depth: tl.tensor,  # [taps], negative in the window
    is_tap: tl.tensor,
    channel: tl.tensor,
    has_channel: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at those depths of the path are loaded as [taps, channels]."""
    after_window, spare, path_ptr, has_context = recorded
    node = tl.where(depth > 0, tl.load(path_ptr + depth, is_tap & (depth > 0), 0), depth)
    row = tl.where(node == SIZE - 1, spare, after_window + node * CHANNELS)
    exists = (is_tap & ((depth >= 0) | has_context))[:, None] & has_channel[None, :]
    return tl.load(row[:, None] + channel[None, :], exists, 0)


@triton.jit
def _convolved(
    inputs: tl.tensor, weights: tl.tensor, bias: tl.tensor, HAS_SILU: tl.constexpr
) -> tl.tensor:
    total = tl.sum(inputs.to(tl.float32) * weights, 0) + bias
    return total * tl.sigmoid(total) if HAS_SILU else total


@triton.jit(do_not_specialize=["table_stride", "block_size"])
def _commit_states_kernel(
    addresses_ptr: tl.tensor,
    table_ptr: tl.tensor,  # this and the next six are the first layer's, for their types
    windows_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    windows_stride: tl.tensor,
    states_stride: tl.tensor,
    IS_DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    GATES: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    batch = (
        query_start_loc_ptr,
        seq_lens_ptr,
        accepted_ptr,
        idx_mapping_ptr,
        paths_ptr,
        table_stride,
        block_size,
    )
    start, path_ptr, accepted, has_context, block, ending_block, to_its_end = _locate(
        batch, _own(addresses_ptr, 0, table_ptr, ALIGNMENT), PATH
    )
    window = _own(addresses_ptr, 1, windows_ptr, ALIGNMENT) + block * windows_stride
    spare = _own(addresses_ptr, 2, spare_ptr, ALIGNMENT) + start // SIZE * CHANNELS
    recorded = (window + (WIDTH - 1) * CHANNELS, spare, path_ptr, has_context)

    head, part = tl.program_id(2) % HEADS, tl.program_id(2) // HEADS
    k, v, tap = tl.arange(0, BLOCK_K), part * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, TAPS)
    has_k, has_v, is_tap = k < K, v < V, tap < WIDTH
    key_at, value_at = KEYS + head // (HEADS // KEY_HEADS) * K + k, VALUES + head * V + v
    weights = _own(addresses_ptr, 3, weight_ptr, ALIGNMENT) + tap[:, None]
    key_weights = tl.load(weights + key_at[None, :] * WIDTH, is_tap[:, None] & has_k[None, :], 0)
    value_weights = tl.load(
        weights + value_at[None, :] * WIDTH, is_tap[:, None] & has_v[None, :], 0
    )
    key_bias, value_bias = tl.zeros([BLOCK_K], tl.float32), tl.zeros([BLOCK_V], tl.float32)
    if bias_ptr is not None:
        biases = _own(addresses_ptr, 4, bias_ptr, ALIGNMENT)
        key_bias += tl.load(biases + key_at, has_k, 0)
        value_bias += tl.load(biases + value_at, has_v, 0)

    states = (
        _own(addresses_ptr, 5, states_ptr, ALIGNMENT) + (head * V + v[:, None]) * K + k[None, :]
    )
    gates = _own(addresses_ptr, 6, gates_ptr, ALIGNMENT) + (start * HEADS + head) * GATES
    exists = has_v[:, None] & has_k[None, :]
    state = tl.load(states + block * states_stride, exists & has_context, 0).to(tl.float32)
    for depth in range(accepted):
        depths = depth - (WIDTH - 1) + tap
        key = _inputs(recorded, depths, is_tap, key_at, has_k, SIZE, CHANNELS)
        value = _inputs(recorded, depths, is_tap, value_at, has_v, SIZE, CHANNELS)
        key = _convolved(key, key_weights, key_bias, HAS_SILU)
        value = _convolved(value, value_weights, value_bias, HAS_SILU)
        own_gates = gates + tl.load(path_ptr + depth, depth > 0, 0) * HEADS * GATES
        if GATES > 2:
            state *= tl.exp(tl.load(own_gates + k, has_k, 0))[None, :]
        else:
            state *= tl.exp(tl.load(own_gates))
        if IS_DELTA:
            key *= inverse_length(key, 0)
            value -= tl.sum(state * key[None, :], 1)
        state += (tl.load(own_gates + (GATES - 1)) * value)[:, None] * key[None, :]
        if depth + 1 == to_its_end:
            tl.store(states + ending_block * states_stride, state, exists)
    tl.store(states + block * states_stride, state, exists)


@triton.jit(do_not_specialize=["table_stride", "block_size"])
def _commit_windows_kernel(
    addresses_ptr: tl.tensor,
    table_ptr: tl.tensor,
    windows_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    windows_stride: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    batch = (
        query_start_loc_ptr,
        seq_lens_ptr,
        accepted_ptr,
        idx_mapping_ptr,
        paths_ptr,
        table_stride,
        block_size,
    )
    start, path_ptr, accepted, has_context, block, ending_block, to_its_end = _locate(
        batch, _own(addresses_ptr, 0, table_ptr, ALIGNMENT), PATH
    )
    windows = _own(addresses_ptr, 1, windows_ptr, ALIGNMENT)
    spare = _own(addresses_ptr, 2, windows_ptr, ALIGNMENT) + start // SIZE * CHANNELS
    after_window = windows + block * windows_stride + (WIDTH - 1) * CHANNELS
    recorded = (after_window, spare, path_ptr, has_context)

    tap, channel = tl.arange(0, TAPS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    is_tap, has_channel, back = tap < WIDTH - 1, channel < CHANNELS, tap - (WIDTH - 1)
    ends = is_tap & (to_its_end <= accepted)
    at_end = _inputs(recorded, to_its_end + back, ends, channel, has_channel, SIZE, CHANNELS)
    last = _inputs(recorded, accepted + back, is_tap, channel, has_channel, SIZE, CHANNELS)
    tl.debug_barrier()  # the new window may hold part of the old one
    windows += tap[:, None] * CHANNELS + channel[None, :]
    tl.store(windows + ending_block * windows_stride, at_end, ends[:, None] & has_channel[None, :])
    tl.store(windows + block * windows_stride, last, is_tap[:, None] & has_channel[None, :])


def commit(
    stack: Stack,
    query_start_loc: Tensor,  # [requests + 1]
    seq_lens: Tensor,  # [requests]: of the context and the tree together
    accepted: Tensor,  # [at least requests]: nodes on the path, the root included
    block_size: int,
    trees: Trees,
) -> None:
    convolution, recurrence, table = stack.first
    channels, width = convolution.weight.shape
    requests, layers, windows = len(seq_lens), len(stack.addresses), convolution.windows
    batch = (
        query_start_loc,
        seq_lens,
        accepted,
        trees.idx_mapping,
        trees.paths,
        table.stride(0),
        block_size,
    )
    taps = next_power_of_2(width)
    constants = (channels, width, taps, trees.size, trees.max_depth + 1, stack.alignment)
    if recurrence:  # first, since it reads the old windows
        rule, (heads, value_size, key_size) = recurrence.rule, recurrence.states.shape[1:]
        block_v = 32 if table.is_cuda else next_power_of_2(value_size)
        _commit_states_kernel[(requests, layers, heads * cdiv(value_size, block_v))](
            stack.addresses,
            *_tensors(stack.first),
            *batch,
            windows.stride(0),
            recurrence.states.stride(0),
            *(rule.is_delta, rule.key_heads, rule.keys, rule.values),
            *(heads, value_size, key_size, recurrence.gates.shape[2]),
            convolution.has_silu,
            *(block_v, next_power_of_2(key_size)),
            *constants,
        )
    block = 1024 if table.is_cuda else next_power_of_2(channels)
    _commit_windows_kernel[(requests, layers, cdiv(channels, block))](
        stack.addresses, table, windows, *batch, windows.stride(0), block, *constants
    )
