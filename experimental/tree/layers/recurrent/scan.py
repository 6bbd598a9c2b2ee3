"""The scan gives each node the output of its own path, from the request's one state.

Unrolled, a node's state is the request's state, decayed along the node's path, plus each ancestor's
update times that ancestor's key, decayed from there on. So the outputs are a masked product, like
attention. Under the delta rule an update also depends on those of its ancestors, and they are
solved one depth at a time. A series in powers of the mask takes fewer products, but its terms
cancel catastrophically when keys repeat.

Reading the states is most of the work, so they are the left factor of each product, and stream
through shared memory as in a matrix product. Outputs and updates are therefore [values, nodes].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2
from ...trees import Trees
from ..rows import TreeRows
from .tensors import Recurrence

_MOST_TILE = 64  # nodes. A larger tree is solved a tile at a time.
_LANES = 32  # trees at once. A graph may have room for far more than a step has.
_CHUNK = 32  # columns of a state that stream in together


@triton.jit
def inverse_length(vectors: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    vectors = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(vectors * vectors, AXIS) + 1e-6)


@triton.jit
def softplus(values: tl.tensor) -> tl.tensor:
    return tl.where(values > 20, values, tl.log(1 + tl.exp(values)))


@triton.jit
def _sees(tree: tl.tuple, node: tl.tensor, other: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """An entry of the [others, nodes] mask is true if the other is on the node's path."""
    ancestors_ptr, _, rows = tree
    exists = (node < rows)[None, :] & (other < rows)[:, None]
    word = tl.load(ancestors_ptr + node[None, :] * WORDS + other[:, None] // 32, exists, 0)
    return (word >> (other[:, None] % 32)) & 1 != 0


@triton.jit
def _gate(tree: tl.tuple, gate_ptr: tl.tensor, stride: tl.tensor, node: tl.tensor) -> tl.tensor:
    _, tokens_ptr, rows = tree
    is_live = (node == 0) | (tl.load(tokens_ptr + node, node < rows, -1) >= 0)
    return tl.where(is_live, tl.load(gate_ptr + node * stride, node < rows, 0), 0).to(tl.float32)


@triton.jit
def _time_step(tree: tl.tuple, clock: tl.tuple, node: tl.tensor) -> tl.tensor:
    times_ptr, stride, bias = clock
    return softplus(_gate(tree, times_ptr, stride, node) + bias)


@triton.jit
def _path_time(
    tree: tl.tuple, clock: tl.tuple, node: tl.tensor, WORDS: tl.constexpr, NODES: tl.constexpr
) -> tl.tensor:
    other = tl.arange(0, NODES)
    steps = _time_step(tree, clock, other)[:, None]
    return tl.sum(tl.where(_sees(tree, node, other, WORDS), steps, 0), 0)


@triton.jit
def _vectors(
    ptr: tl.tensor,
    node: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    k = tl.arange(0, BLOCK_K)[None, :]
    return tl.load(ptr + node[:, None] * CHANNELS + k, (node < rows)[:, None] & (k < K), 0)


@triton.jit(
    do_not_specialize=[
        "times_ptr",
        "times_stride",
        "steps_ptr",
        "steps_stride",
        "table_stride",
        "block_size",
    ]
)
def _scan_kernel(
    mixed_ptr: tl.tensor,
    times_ptr: tl.tensor,
    times_stride: tl.tensor,
    steps_ptr: tl.tensor,
    steps_stride: tl.tensor,
    out_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    states_ptr: tl.tensor,
    states_stride: tl.tensor,
    rates_ptr: tl.tensor,
    time_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    num_trees_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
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
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    trees, lanes = tl.load(num_trees_ptr), tl.num_programs(0)
    # What the compiler would move out of this loop would cost half of the registers.
    for request in tl.range(tl.program_id(0), trees, lanes, num_stages=1, disable_licm=True):
        start = tl.load(query_start_loc_ptr + request)
        rows = tl.load(query_start_loc_ptr + request + 1) - start
        start = start.to(tl.int64)
        length, slot = tl.load(seq_lens_ptr + request), tl.load(idx_mapping_ptr + request)
        block = tl.load(table_ptr + request * table_stride + (length - 1) // block_size).to(
            tl.int64
        )
        tree = (ancestors_ptr + slot * SIZE * WORDS, tokens_ptr + slot * SIZE, rows)
        time_bias = tl.load(time_bias_ptr + head).to(tl.float32)
        clock = (times_ptr + start * times_stride + head, times_stride, time_bias)
        rate = tl.load(rates_ptr + head).to(tl.float32)
        if IS_DELTA:
            rate = -tl.exp(rate)

        v = (tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
        state_ptr = states_ptr + block * states_stride + head * V * K
        has_state = (length > rows) & (block > 0)
        own_ptr = mixed_ptr + start * CHANNELS
        by_key = own_ptr + head // (HEADS // KEY_HEADS) * K
        by_value = (start * HEADS + head) * V + v

        for first in tl.range(
            0, tl.minimum(rows, NODES) if NODES > TILE else 1, TILE, num_stages=1, disable_licm=True
        ):
            node = first + tl.arange(0, TILE)
            exists, column = (node < rows)[None, :], node[None, :]
            queries = _vectors(by_key + QUERIES, node, rows, CHANNELS, K, BLOCK_K)
            keys = _vectors(by_key + KEYS, node, rows, CHANNELS, K, BLOCK_K)
            time_step = _time_step(tree, clock, node)
            step = time_step
            if IS_DELTA:
                step = _gate(tree, steps_ptr + start * steps_stride + head, steps_stride, node)
                step = STEP_SCALE * tl.sigmoid(step)
            gates = gates_ptr + ((start + node) * HEADS + head) * 2
            tl.store(gates, rate * time_step, (node < rows) & (tl.program_id(2) == 0))
            tl.store(gates + 1, step, (node < rows) & (tl.program_id(2) == 0))

            # The lengths are applied after the products, whose inputs are then exact.
            log_decay = rate * _path_time(tree, clock, node, WORDS, NODES)
            left = tl.exp(log_decay[None, :] - log_decay[:, None])
            left = tl.where(_sees(tree, node, node, WORDS), left, 0)
            scores = left * tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            if IS_DELTA:
                # From here on an update includes the inverse length of its key.
                unit, scale = inverse_length(keys, 1), inverse_length(queries, 1) * K**-0.5
                step, weight = step * unit, (step * unit * unit)[None, :]
                overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
                overlaps = tl.where(column > node[:, None], weight * left * overlaps, 0)
                depths = tl.load(depths_ptr + slot * SIZE + node, node < rows, 0)

            out = tl.zeros([BLOCK_V, TILE], tl.float32)
            held = tl.zeros([BLOCK_V, TILE], tl.float32)
            for first_k in tl.range(0, K, CHUNK, num_stages=3):
                some = first_k + tl.arange(0, CHUNK)
                in_state = (v < V) & (some < K)[None, :] & has_state
                state = tl.load(state_ptr + v * K + some[None, :], in_state, 0).to(tl.float32)
                at, has_some = by_key + column * CHANNELS + some[:, None], (some < K)[:, None]
                factor = tl.load(at + QUERIES, exists & has_some, 0).to(tl.float32)
                out = tl.dot(state, factor, out, PRECISION)
                if IS_DELTA:
                    factor = tl.load(at + KEYS, exists & has_some, 0).to(tl.float32)
                    held = tl.dot(state, factor, held, PRECISION)
            decay = tl.exp(log_decay)[None, :]
            out, held = decay * out, decay * held

            if NODES > TILE:
                for earlier in tl.range(0, first, TILE, num_stages=1, disable_licm=True):
                    other = earlier + tl.arange(0, TILE)
                    their_keys = _vectors(by_key + KEYS, other, rows, CHANNELS, K, BLOCK_K)
                    theirs = tl.load(updates_ptr + by_value + other[None, :] * HEADS * V, v < V, 0)
                    until = rate * _path_time(tree, clock, other, WORDS, NODES)
                    since = tl.exp(log_decay[None, :] - until[:, None])
                    since = tl.where(_sees(tree, node, other, WORDS), since, 0)
                    own = _vectors(by_key + QUERIES, node, rows, CHANNELS, K, BLOCK_K)
                    seen = tl.dot(their_keys, tl.trans(own), input_precision=PRECISION)
                    out = tl.dot(theirs, since * seen, out, PRECISION)
                    if IS_DELTA:
                        own = _vectors(by_key + KEYS, node, rows, CHANNELS, K, BLOCK_K)
                        seen = tl.dot(their_keys, tl.trans(own), input_precision=PRECISION)
                        held = tl.dot(theirs, since * seen, held, PRECISION)

            values_at = own_ptr + VALUES + head * V + column * CHANNELS + v
            values = tl.load(values_at, exists & (v < V), 0).to(tl.float32)
            updates = step[None, :] * values
            if IS_DELTA:
                updates -= weight * held
                for depth in tl.range(1, tl.max(depths, 0) + 1, num_stages=1):
                    taken = tl.dot(updates, overlaps, input_precision=PRECISION)
                    updates -= tl.where(depths[None, :] == depth, taken, 0)
            out = tl.dot(updates, scores, out, PRECISION)
            if IS_DELTA:
                out *= scale[None, :]
            if skip_ptr is not None:
                out += tl.load(skip_ptr + head).to(tl.float32) * values
            tl.store(out_ptr + by_value + column * HEADS * V, out, exists & (v < V))
            if NODES > TILE:
                is_needed = (v < V) & (first + TILE < rows)
                tl.store(updates_ptr + by_value + column * HEADS * V, updates, is_needed)
                tl.debug_barrier()


def kernel_sizes(trees: Trees) -> list[int]:
    """The kernel is compiled for these numbers of rows."""
    most = max(16, next_power_of_2(trees.size))
    return [*(size for size in (16, 32, _MOST_TILE) if size < most), most]


def kernel_shapes(trees: Trees) -> list[tuple[int, int]]:
    """A shape is the rows of a tile and of a tree. Few trees of a step are larger than its mean."""
    sizes = kernel_sizes(trees)
    tiles = [size for size in sizes if size <= _MOST_TILE]
    return [
        (tile, nodes)
        for nodes in sizes
        for tile in tiles
        if min(nodes // 4, _MOST_TILE) <= tile <= nodes
    ]


def scan(
    mixed: Tensor,  # [rows, channels], from `convolve`
    times: Tensor,  # [rows, heads]: before the bias and the softplus
    steps: Tensor | None,  # [rows, heads]: before the sigmoid. Only the delta rule has these.
    out: Tensor,  # [rows, heads, value size]
    layer: Recurrence,
    rows: TreeRows,
    trees: Trees,
) -> None:
    """The scan records the gates, and leaves the states as they are."""
    heads, value_size, key_size = layer.states.shape[1:]
    assert out.is_contiguous() and layer.states[0].is_contiguous() and times.stride(1) == 1
    usual = 1 if rows.is_on_device else min(rows.mean_query_len, _MOST_TILE)
    tile, nodes = next(
        shape
        for shape in kernel_shapes(trees)
        if shape[0] >= usual and shape[1] >= rows.max_query_len
    )
    updates = None
    if nodes > tile:
        updates = mixed.new_empty(len(mixed), heads, value_size, dtype=torch.float32)
    block_v, block_k = (max(16, next_power_of_2(size)) for size in (value_size, key_size))
    if mixed.is_cuda:
        block_v = min(block_v, 128 if tile == 16 else 64)
    lanes = min(len(rows.seq_lens), _LANES if mixed.is_cuda else 2)
    _scan_kernel[(lanes, heads, cdiv(value_size, block_v))](
        mixed,
        times,
        times.stride(0),
        steps,
        0 if steps is None else steps.stride(0),
        out,
        updates,
        layer.states,
        layer.states.stride(0),
        layer.rates,
        layer.time_bias,
        layer.skip,
        layer.gates,
        rows.query_start_loc,
        rows.seq_lens,
        rows.block_table,
        rows.block_table.stride(0),
        rows.block_size,
        trees.num_trees,
        trees.idx_mapping,
        trees.ancestors,
        trees.tokens,
        trees.depths,
        *layer.rule,
        heads,
        value_size,
        key_size,
        CHANNELS=mixed.shape[1],
        SIZE=trees.size,
        WORDS=trees.ancestors.shape[2],
        NODES=nodes,
        TILE=tile,
        BLOCK_V=block_v,
        BLOCK_K=block_k,
        CHUNK=min(block_k, _CHUNK) if mixed.is_cuda else max(16, block_k // 2),
        PRECISION="ieee" if mixed.dtype == torch.float32 else "tf32",
    )
