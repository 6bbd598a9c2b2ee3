"""KDA is the delta rule with a decay for each channel of the keys. This is its scan.

The product of a node's query and an ancestor's key then has the decay between them inside its sum.
Splitting that decay into a factor for each side would overflow on a deep path. So every node climbs
to the root, and sums the log-decays as it goes. The rest is as in scan.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .scan import inverse_length, softplus
from .tensors import Recurrence

MOST_ROWS = 64  # of a tree, which is solved as one tile
_LANES = 32  # trees at once


@triton.jit
def _unit_vectors(at: tl.tensor, exists: tl.tensor) -> tl.tensor:
    vectors = tl.load(at, exists, 0).to(tl.float32)
    return vectors * inverse_length(vectors, 1)[:, None]


@triton.jit(do_not_specialize=["steps_ptr", "steps_stride", "table_stride", "block_size"])
def _kda_kernel(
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
    gates_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    num_trees_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    LEAST_LOG_DECAY: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,  # and the size of the values
    SIZE: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    head, node, k = tl.program_id(1), tl.arange(0, NODES), tl.arange(0, BLOCK_K)[None, :]
    v = (tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    trees, lanes = tl.load(num_trees_ptr), tl.num_programs(0)
    for request in tl.range(tl.program_id(0), trees, lanes, num_stages=1, disable_licm=True):
        start = tl.load(query_start_loc_ptr + request)
        rows = tl.load(query_start_loc_ptr + request + 1) - start
        start, length = start.to(tl.int64), tl.load(seq_lens_ptr + request)
        tree = tl.load(idx_mapping_ptr + request) * SIZE
        exists = node < rows
        in_tile = exists[:, None] & (k < K)
        # A dead row's gates may hold anything. Its queries, keys and values are zeros.
        is_live = exists & ((node == 0) | (tl.load(tokens_ptr + tree + node, exists, -1) >= 0))

        times_at = times_ptr + (start + node)[:, None] * times_stride + head * K + k
        time = tl.load(times_at, in_tile & is_live[:, None], 0).to(tl.float32)
        time += tl.load(time_bias_ptr + head * K + k, k < K, 0).to(tl.float32)
        rate = tl.exp(tl.load(rates_ptr + head).to(tl.float32))
        if LEAST_LOG_DECAY is None:
            log_decay = -rate * softplus(time)
        else:
            log_decay = LEAST_LOG_DECAY * tl.sigmoid(rate * time)
        step = tl.load(steps_ptr + (start + node) * steps_stride + head, is_live, 0)
        step = tl.sigmoid(step.to(tl.float32))
        # Each part of the values writes the same gates, and reads them back.
        gates, gates_stride = gates_ptr + (start * HEADS + head) * (K + 1), HEADS * (K + 1)
        tl.store(gates + node[:, None] * gates_stride + k, log_decay, in_tile)
        tl.store(gates + node * gates_stride + K, step, exists)
        tl.debug_barrier()

        own, channels = mixed_ptr + start * (3 * HEADS * K) + head * K, 3 * HEADS * K
        queries = _unit_vectors(own + node[:, None] * channels + k, in_tile) * K**-0.5
        keys = _unit_vectors(own + HEADS * K + node[:, None] * channels + k, in_tile)
        depths = tl.load(depths_ptr + tree + node, exists, 0)
        deepest, above, other = tl.max(depths, 0), node, node[:, None]
        # [ancestors, nodes]
        scores = tl.where(other == node[None, :], tl.sum(queries * keys, 1)[None, :], 0)
        overlaps = tl.zeros([NODES, NODES], tl.float32)
        for back in tl.range(1, deepest + 1, num_stages=1):
            climbs = back <= depths
            above = tl.load(parents_ptr + tree + above, climbs, 0)
            has_key = climbs[:, None] & (k < K)
            theirs = _unit_vectors(own + HEADS * K + above[:, None] * channels + k, has_key)
            theirs *= tl.exp(log_decay)
            is_theirs = other == above[None, :]
            scores += tl.where(is_theirs, tl.sum(queries * theirs, 1)[None, :], 0)
            overlaps += tl.where(is_theirs, (step * tl.sum(keys * theirs, 1))[None, :], 0)
            log_decay += tl.load(gates + above[:, None] * gates_stride + k, has_key, 0)

        block = tl.load(table_ptr + request * table_stride + (length - 1) // block_size)
        in_state = (v < K) & (k < K) & (length > rows) & (block > 0)
        state_at = states_ptr + block.to(tl.int64) * states_stride + (head * K + v) * K + k
        state, decay = tl.load(state_at, in_state, 0).to(tl.float32), tl.exp(log_decay)
        out = tl.dot(state, tl.trans(queries * decay), input_precision=PRECISION)
        held = tl.dot(state, tl.trans(keys * decay), input_precision=PRECISION)

        has_value = exists[None, :] & (v < K)
        values = tl.load(own + 2 * HEADS * K + node[None, :] * channels + v, has_value, 0)
        updates = step[None, :] * (values.to(tl.float32) - held)
        for depth in tl.range(1, deepest + 1, num_stages=1):
            taken = tl.dot(updates, overlaps, input_precision=PRECISION)
            updates -= tl.where(depths[None, :] == depth, taken, 0)
        out = tl.dot(updates, scores, out, PRECISION)
        tl.store(out_ptr + ((start + node[None, :]) * HEADS + head) * K + v, out, has_value)


def scan_kda(
    mixed: Tensor,  # [rows, queries, keys and values], from `convolve`
    times: Tensor,  # [rows, heads * key size]: before the bias and the gate's function
    steps: Tensor,  # [rows, heads]: before the sigmoid
    out: Tensor,  # [rows, heads, value size]
    layer: Recurrence,
    rows: TreeRows,
    trees: Trees,
) -> None:
    """The scan records the gates, and leaves the states as they are."""
    heads, size, _ = layer.states.shape[1:]
    assert out.is_contiguous() and layer.states[0].is_contiguous() and times.stride(1) == 1
    assert mixed.shape[1] == 3 * heads * size and rows.max_query_len <= MOST_ROWS
    nodes, block_k = (max(16, next_power_of_2(each)) for each in (rows.max_query_len, size))
    block_v = min(block_k, 64) if mixed.is_cuda else block_k
    lanes = min(len(rows.seq_lens), _LANES if mixed.is_cuda else 2)
    _kda_kernel[(lanes, heads, cdiv(size, block_v))](
        *(mixed, times, times.stride(0), steps, steps.stride(0), out),
        *(layer.states, layer.states.stride(0), layer.rates, layer.time_bias, layer.gates),
        *(rows.query_start_loc, rows.seq_lens, rows.block_table, rows.block_table.stride(0)),
        rows.block_size,
        *(trees.num_trees, trees.idx_mapping, trees.parents, trees.tokens, trees.depths),
        LEAST_LOG_DECAY=layer.least_log_decay,
        HEADS=heads,
        K=size,
        SIZE=trees.size,
        NODES=nodes,
        BLOCK_V=block_v,
        BLOCK_K=block_k,
        PRECISION="ieee" if mixed.dtype == torch.float32 else "tf32",
        num_warps=4 if nodes == 16 else 8,
    )
