"""A request with no tree keeps all of its rows, so its state advances in the forward pass.

A prefill goes a chunk at a time, by the scan's products with a chain for a tree. A request of one
row has a kernel of its own, which is small enough to run at the speed of memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from .scan import inverse_length, softplus
from .sequences import Sequences, locate, rows_of
from .tensors import Recurrence

_LEVELS = tl.constexpr(5)
_CHUNK = tl.constexpr(2**_LEVELS.value)  # rows
_ALIGNMENT_VARIES = ["times_ptr", "times_stride", "steps_ptr", "steps_stride", "requests"]


@triton.jit
def _solve(overlaps: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The result is the inverse of the identity plus a strictly lower triangle.

    It is known for blocks on the diagonal, which double. That is as stable as substitution.
    """
    row, column = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -overlaps, 0.0))
    for level in tl.static_range(1, _LEVELS):
        between = tl.where((row ^ column) >> level == 1, overlaps, 0.0)
        between = tl.dot(between, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, between, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=_ALIGNMENT_VARIES)
def _chunks_kernel(
    mixed_ptr: tl.tensor,
    times_ptr: tl.tensor,
    times_stride: tl.tensor,
    steps_ptr: tl.tensor,
    steps_stride: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    states_stride: tl.tensor,
    rates_ptr: tl.tensor,
    time_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    num_trees_ptr: tl.tensor,
    batch: tl.tuple,
    requests: tl.tensor,
    IS_DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STEP_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    REQUESTS: tl.constexpr,
    FACTORS: tl.constexpr,  # the type in which the large products are taken
    PRECISION: tl.constexpr,
) -> None:
    each, head = tl.arange(0, REQUESTS), tl.program_id(1)
    is_prefill = (each >= tl.load(num_trees_ptr)) & (rows_of(batch, each, requests) > 1)
    ranks = tl.cumsum(is_prefill.to(tl.int32), 0)
    k, v = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    has_k, has_v, place = (k < K)[None, :], (v < V)[None, :], tl.arange(0, _CHUNK)
    states = states_ptr + (head * V + v[None, :]) * K + k[:, None]
    in_state = (k < K)[:, None] & has_v
    by_key = mixed_ptr + head // (HEADS // KEY_HEADS) * K + k[None, :]

    for rank in tl.range(tl.program_id(0), tl.max(ranks, 0), tl.num_programs(0), disable_licm=True):
        request = tl.sum((ranks <= rank).to(tl.int32), 0)
        start, rows, has_context, block, checkpoint, its_block = locate(batch, request)
        time_bias, rate = tl.load(time_bias_ptr + head), tl.load(rates_ptr + head).to(tl.float32)
        if IS_DELTA:
            rate = -tl.exp(rate)
        state = tl.load(states + block * states_stride, in_state & has_context, 0).to(tl.float32)
        first, rows = 0, tl.where(block > 0, rows, 0)  # a dummy run has no blocks
        while first < rows:
            end = tl.minimum(first + _CHUNK, tl.where(first < checkpoint, checkpoint, rows))
            row, has_row = start + first + place, first + place < end
            exists, at = has_row[:, None], row[:, None] * CHANNELS
            queries = tl.load(by_key + QUERIES + at, exists & has_k, 0).to(FACTORS)
            keys = tl.load(by_key + KEYS + at, exists & has_k, 0).to(FACTORS)
            values_at = mixed_ptr + VALUES + head * V + at + v[None, :]
            values = tl.load(values_at, exists & has_v, 0).to(tl.float32)
            time = tl.load(times_ptr + row * times_stride + head, has_row, 0).to(tl.float32)
            step = tl.where(has_row, softplus(time + time_bias.to(tl.float32)), 0)
            log_decay, whole = rate * tl.cumsum(step, 0), rate * tl.sum(step, 0)
            decay, before = tl.exp(log_decay)[:, None], state.to(FACTORS)
            left = tl.exp(log_decay[:, None] - log_decay[None, :])
            left = tl.where(place[:, None] >= place[None, :], left, 0)

            if IS_DELTA:  # as in the scan, an update includes the inverse length of its key
                step = tl.load(steps_ptr + row * steps_stride + head, has_row, 0).to(tl.float32)
                step = tl.where(has_row, STEP_SCALE * tl.sigmoid(step), 0)
                unit = inverse_length(keys, 1)[:, None]
                weight = step[:, None] * unit * unit
                held = decay * tl.dot(keys, before, input_precision=PRECISION)
                overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
                overlaps = tl.where(place[:, None] > place[None, :], weight * left * overlaps, 0)
                updates = step[:, None] * unit * values - weight * held
                inverse = _solve(overlaps, PRECISION)
                updates = tl.dot(inverse, updates, input_precision=PRECISION)
            else:
                updates = step[:, None] * values

            scores = left * tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            out = decay * tl.dot(queries, before, input_precision=PRECISION)
            out += tl.dot(scores, updates, input_precision=PRECISION)
            if IS_DELTA:
                out *= inverse_length(queries, 1)[:, None] * K**-0.5
            if skip_ptr is not None:
                out += tl.load(skip_ptr + head).to(tl.float32) * values
            tl.store(out_ptr + (row[:, None] * HEADS + head) * V + v[None, :], out, exists & has_v)

            updates = (tl.exp(whole - log_decay)[:, None] * updates).to(FACTORS)
            state = tl.dot(tl.trans(keys), updates, tl.exp(whole) * state, PRECISION)
            if (end == checkpoint) & (its_block > 0):
                tl.store(states + its_block * states_stride, state, in_state)
            first = end
        tl.store(states + block * states_stride, state, in_state & (block > 0))


@triton.jit(do_not_specialize=_ALIGNMENT_VARIES)
def _one_row_kernel(
    mixed_ptr: tl.tensor,
    times_ptr: tl.tensor,
    times_stride: tl.tensor,
    steps_ptr: tl.tensor,
    steps_stride: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    states_stride: tl.tensor,
    rates_ptr: tl.tensor,
    time_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    num_trees_ptr: tl.tensor,
    batch: tl.tuple,
    requests: tl.tensor,
    IS_DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STEP_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head, request = tl.program_id(1), tl.load(num_trees_ptr) + tl.program_id(0)
    k, v = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    states = states_ptr + (head * V + v[:, None]) * K + k[None, :]
    while rows_of(batch, request, requests) > 0:
        row, rows, has_context, block, _, its_block = locate(batch, request)
        if (rows == 1) & (block > 0):
            in_state = (v < V)[:, None] & (k < K)[None, :]
            state = tl.load(states + block * states_stride, in_state & has_context, 0)
            by_key = mixed_ptr + row * CHANNELS + head // (HEADS // KEY_HEADS) * K + k
            query = tl.load(by_key + QUERIES, k < K, 0).to(tl.float32)
            key = tl.load(by_key + KEYS, k < K, 0).to(tl.float32)
            value = tl.load(mixed_ptr + row * CHANNELS + VALUES + head * V + v, v < V, 0)
            time = tl.load(times_ptr + row * times_stride + head).to(tl.float32)
            step = softplus(time + tl.load(time_bias_ptr + head).to(tl.float32))
            rate, update = tl.load(rates_ptr + head).to(tl.float32), value.to(tl.float32)
            if IS_DELTA:
                rate = -tl.exp(rate)
            after = state.to(tl.float32) * tl.exp(rate * step)
            if IS_DELTA:
                gate = tl.load(steps_ptr + row * steps_stride + head).to(tl.float32)
                step = STEP_SCALE * tl.sigmoid(gate)
                query *= inverse_length(query, 0) * K**-0.5
                key *= inverse_length(key, 0)
                update -= tl.sum(after * key[None, :], 1)
            after += (step * update)[:, None] * key[None, :]
            out = tl.sum(after * query[None, :], 1)
            if skip_ptr is not None:
                out += tl.load(skip_ptr + head).to(tl.float32) * value.to(tl.float32)
            tl.store(out_ptr + (row * HEADS + head) * V + v, out, v < V)
            tl.store(states + block * states_stride, after, in_state)
            if its_block > 0:
                tl.store(states + its_block * states_stride, after, in_state)
        request += tl.num_programs(0)


def advance(
    mixed: Tensor,  # this and the next three are as for `scan`, with the whole batch's rows
    times: Tensor,
    steps: Tensor | None,
    out: Tensor,
    layer: Recurrence,
    batch: Sequences,
    trees: Trees,
) -> None:
    """The sequences get their rows of the output, and their states after those rows."""
    heads, value_size, key_size = layer.states.shape[1:]
    block_v = 32 if mixed.is_cuda else max(16, next_power_of_2(value_size))
    arguments = (
        *(mixed, times, times.stride(0), steps, 0 if steps is None else steps.stride(0), out),
        *(layer.states, layer.states.stride(0), layer.rates, layer.time_bias, layer.skip),
        *(trees.num_trees, *batch.arguments(), *layer.rule, heads, value_size, key_size),
        *(mixed.shape[1], block_v, max(16, next_power_of_2(key_size))),
    )
    parts = cdiv(value_size, block_v)
    _one_row_kernel[(8 if mixed.is_cuda else 2, heads, parts)](*arguments)
    _chunks_kernel[(2, heads, parts)](
        *arguments,
        REQUESTS=max(32, next_power_of_2(len(trees.parents))),
        FACTORS=tl.bfloat16 if mixed.dtype == torch.bfloat16 else tl.float32,
        PRECISION="ieee" if mixed.dtype == torch.float32 else "tf32",
        num_warps=8,
    )
