"""A decoder layer of the assistant has four phases: queries, attention, output and MLP."""

import triton
import triton.language as tl

from .group import add_up, barrier, normalize, project, read, share_of, times

_KEYS = tl.constexpr(32)  # in a tile


@triton.jit
def _rotated_query(
    query_ptr: tl.tensor, layer: tl.tuple, position: tl.tensor, EPSILON: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = layer.HEAD // 2
    column = tl.arange(0, layer.HEAD)
    partner = (column + HALF) % layer.HEAD
    query = tl.load(query_ptr + column)
    own = query * tl.load(layer.query_norm + column).to(tl.float32)
    other = tl.load(query_ptr + partner) * tl.load(layer.query_norm + partner).to(tl.float32)
    angle_ptr = layer.rotations + position * layer.HEAD + column % HALF
    cosine, sine = tl.load(angle_ptr).to(tl.float32), tl.load(angle_ptr + HALF).to(tl.float32)
    rotated = own * cosine + tl.where(column < HALF, -other, other) * sine
    return rotated * tl.rsqrt(tl.sum(query * query) / layer.HEAD + EPSILON)


@triton.jit
def _attend(
    query: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layer: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The query attends to keys `low` to `high`. The lse is returned too, for the merge.

    Gemma-4 does not scale its scores.
    """
    maximum, total = -1e30, 0.0
    weighted = tl.zeros([layer.HEAD], tl.float32)
    key = low + tl.arange(0, _KEYS)
    page = tl.load(table_ptr + key // layer.PAGE, key < high, 0)
    for first in range(low, high, _KEYS):
        key = first + tl.arange(0, _KEYS)
        start = page.to(tl.int64) * layer.PAGE_STRIDE + key % layer.PAGE * layer.TOKEN_STRIDE
        keys_at = cache_ptr + start[:, None] + tl.arange(0, layer.HEAD)[None, :]
        keys = read(keys_at, (key < high)[:, None])
        values = read(keys_at + layer.HEAD, (key < high)[:, None])
        page = tl.load(table_ptr + (key + _KEYS) // layer.PAGE, key + _KEYS < high, 0)
        scores = tl.where(key < high, tl.sum(keys * query[None, :], 1), float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores))
        weights, decay = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        weighted = weighted * decay + tl.sum(values * weights[:, None], 0)
        maximum, total = new_maximum, total * decay + tl.sum(weights)
    total = tl.maximum(total, 1e-30)
    return weighted / total, maximum + tl.log(total)


@triton.jit
def _attention(
    hidden: tl.tensor,
    model: tl.tuple,
    layer: tl.tuple,
    table_ptr: tl.tensor,
    length: tl.tensor,
    scratch: tl.tuple,
    group: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    counter_ptr, block, blocks = group
    SIZE: tl.constexpr = model.HEADS * layer.HEAD
    SPLITS: tl.constexpr = share_of(TILES, model.HEADS)
    project(scratch.queries, layer.query, hidden, block, blocks, SIZE, TILES)
    barrier(counter_ptr, block, blocks)

    column = tl.arange(0, layer.HEAD)
    oldest = tl.maximum(length - layer.WINDOW, 0) if layer.WINDOW > 0 else 0
    share = tl.cdiv(length - oldest, SPLITS)
    for tile in range(block, model.HEADS * SPLITS, blocks):
        head, low = tile // SPLITS, oldest + tile % SPLITS * share
        query_ptr = scratch.queries + head * layer.HEAD
        query = _rotated_query(query_ptr, layer, length - 1, model.EPSILON)
        cache_ptr = layer.cache + (head // layer.SHARING).to(tl.int64) * layer.KV_HEAD_STRIDE
        high = tl.minimum(low + share, length)
        mean, log_total = _attend(query, cache_ptr, table_ptr, layer, low, high)
        tl.store(scratch.attended + tile * layer.HEAD + column, mean)
        tl.store(scratch.lse + tile, log_total)
    barrier(counter_ptr, block, blocks)

    # A tile merges one head's splits, and takes it through some rows of the output projection.
    ROWS: tl.constexpr = share_of(model.HIDDEN, SPLITS)
    for tile in range(block, model.HEADS * SPLITS, blocks):
        head, row = tile // SPLITS, tile % SPLITS * ROWS + tl.arange(0, ROWS)
        matrix_at = layer.output + row[:, None] * SIZE + head * layer.HEAD + column[None, :]
        matrix = read(matrix_at, (row < model.HIDDEN)[:, None])
        split = head * SPLITS + tl.arange(0, SPLITS)
        means = tl.load(scratch.attended + split[:, None] * layer.HEAD + column[None, :])
        lse = tl.load(scratch.lse + split)
        weights = tl.exp(lse - tl.max(lse))
        merged = tl.sum(means * weights[:, None], 0)
        output = tl.sum(matrix * merged[None, :], 1) / tl.sum(weights)
        tl.store(scratch.outputs + head * model.HIDDEN + row, output, row < model.HIDDEN)
    barrier(counter_ptr, block, blocks)
    return add_up(scratch.outputs, model.HEADS, model.HIDDEN)


@triton.jit
def _mlp(
    hidden: tl.tensor, layer: tl.tuple, downs_ptr: tl.tensor, group: tl.tuple, TILES: tl.constexpr
) -> tl.tensor:
    """Each tile takes its inner units through the down projection too, which saves a barrier."""
    counter_ptr, block, blocks = group
    HIDDEN: tl.constexpr = hidden.shape[0]
    UNITS: tl.constexpr = share_of(layer.INNER, TILES)
    PARTS: tl.constexpr = (layer.INNER + UNITS - 1) // UNITS
    row = tl.arange(0, HIDDEN)
    for tile in range(block, PARTS, blocks):
        unit = tile * UNITS + tl.arange(0, UNITS)
        exists = unit < layer.INNER
        down = tl.load(layer.down + row[:, None] * layer.INNER + unit[None, :], exists[None, :], 0)
        both = tl.arange(0, 2 * UNITS)  # a gate's row, then its unit's
        inner = tile * UNITS + both // 2
        sums = times(layer.gate_and_up, inner + both % 2 * layer.INNER, inner < layer.INNER, hidden)
        gate, up = tl.split(tl.reshape(sums, [UNITS, 2]))
        gelu = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        part = tl.sum(down.to(tl.float32) * (gelu * up)[None, :], 1)
        tl.store(downs_ptr + tile * HIDDEN + row, part)
    barrier(counter_ptr, block, blocks)
    return add_up(downs_ptr, PARTS, HIDDEN)


@triton.jit
def run_layer(
    hidden: tl.tensor,
    model: tl.tuple,
    layer: tl.tuple,
    table_ptr: tl.tensor,
    length: tl.tensor,
    scratch: tl.tuple,
    group: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    scalar = tl.load(layer.scalar).to(tl.float32)
    update = normalize(hidden, layer.input_norm, model.EPSILON)
    update = _attention(update, model, layer, table_ptr, length, scratch, group, TILES)
    hidden += normalize(update, layer.attention_norm, model.EPSILON)
    update = normalize(hidden, layer.mlp_input_norm, model.EPSILON)
    update = _mlp(update, layer, scratch.downs, group, TILES)
    return (hidden + normalize(update, layer.mlp_norm, model.EPSILON)) * scalar
