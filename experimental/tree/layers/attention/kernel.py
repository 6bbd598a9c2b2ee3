"""The Triton kernel lets a node attend to the context, its ancestors and itself.

A program takes a tile of one request's queries, with the heads that share a KV head packed
together, and one split of the keys.

In a latent cache a token's value is also the start of its key, and `k_pe` ends the key. In a cache
that is scaled by token, each key and each value is followed by its scale, in four bytes.
"""

import triton
import triton.language as tl

_SHORT_SHARE = tl.constexpr(5)  # tiles of keys
_SCALE_BYTES = tl.constexpr(4)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _decode(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Unsigned bytes hold e4m3, for which Triton has no type before sm_89."""
    if stored.dtype == tl.uint8:
        # In a float16's fields, they give 1/256 of the number, be it normal or subnormal.
        bits = stored.to(tl.uint16)
        bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def _load_scales(bytes_ptr: tl.tensor, exists: tl.tensor) -> tl.tensor:
    scales_ptr = bytes_ptr.to(tl.pointer_type(tl.float32))
    return tl.load(scales_ptr, exists, None if exists is None else 0.0)[None, :]


@triton.jit
def _attend_tile(
    queries: tl.tuple,  # [BLOCK_Q, PADDED_HEAD], and for a latent cache [BLOCK_Q, ROPE_DIM]
    paged: tl.tuple,
    key: tl.tensor,  # [BLOCK_K]
    exists: tl.tensor,  # [BLOCK_K], or None for all
    visible: tl.tensor,  # [BLOCK_Q, BLOCK_K], or None for all
    state: tl.tuple,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tuple:
    """The online softmax takes in one tile of keys, in base 2."""
    maximum, total, weighted = state
    head_ptr, columns_ptr, in_head, table_ptr, block_stride, token_stride, by_value, gaps = paged
    block = tl.load(table_ptr + key // PAGE, exists, None if exists is None else 0).to(tl.int64)
    token_at = block * block_stride + key % PAGE * token_stride
    offsets = token_at[:, None]
    query, keys_at = queries[0], columns_ptr + offsets
    load_mask = in_head if exists is None else exists[:, None] & in_head
    keys = _decode(tl.load(keys_at, load_mask, 0.0), query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if len(gaps) > 0:
        scores *= _load_scales(head_ptr + token_at + gaps[0], exists)
    if len(queries) > 1:
        k_pe_at = head_ptr + offsets + HEAD + tl.arange(0, queries[1].shape[1])[None, :]
        k_pe = tl.load(k_pe_at) if exists is None else tl.load(k_pe_at, exists[:, None], 0.0)
        k_pe = _decode(k_pe, query.dtype)
        scores = tl.dot(queries[1], tl.trans(k_pe), scores, input_precision="ieee")
    factor = scale * _LOG2_E  # applied last, where it fuses with the subtraction
    if SOFT_CAP > 0:
        scores, factor = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1, SOFT_CAP * _LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_maximum[:, None])
    decay = tl.exp2(maximum - new_maximum)
    if len(by_value) > 0:  # which has other columns than the keys
        keys_at = head_ptr + by_value[0] + offsets
        load_mask = by_value[1] if exists is None else exists[:, None] & by_value[1]
    shares = weights
    if len(gaps) > 0:
        keys_at += _SCALE_BYTES
        shares = weights * _load_scales(head_ptr + token_at + gaps[1], exists)
    values = keys if len(queries) > 1 else tl.load(keys_at + HEAD, load_mask, 0.0)
    values = _decode(values, query.dtype)
    weighted = tl.dot(
        shares.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
    )
    return new_maximum, total * decay + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["splits", "first_node", "lse_stride"])
def attention_kernel(
    output_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_parts_ptr: tl.tensor,
    query_ptr: tl.tensor,
    q_pe: tl.tuple,  # the pointer and two strides, or nothing
    cache_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scales: tl.tuple,
    scale_strides: tl.tuple,
    block_table_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    block_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    token_stride: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    first_node: tl.tensor,
    work_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    lse_stride: tl.tensor,
    num_trees_ptr: tl.tensor,  # or None, if every request that gets a program has a tree
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    HEAD_V: tl.constexpr,
    PADDED_HEAD_V: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SCALED_BY_TOKEN: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    if work_ptr is None:
        tile, request = tl.program_id(0), tl.program_id(2)
        kv_head, split = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
        offset = 0
    else:
        kv_head, work_ptr = tl.program_id(0), work_ptr + 5 * tl.program_id(1)
        request, tile = tl.load(work_ptr), tl.load(work_ptr + 1)
        split, splits = tl.load(work_ptr + 2), tl.load(work_ptr + 3)
        offset = tl.load(work_ptr + 4)
        if request < 0:
            return
    start = tl.load(query_start_loc_ptr + request)
    rows = tl.load(query_start_loc_ptr + request + 1) - start
    if tile * BLOCK_Q >= rows * GROUP:
        return
    tree = tl.load(idx_mapping_ptr + request) * SIZE

    packed = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    is_real = packed < rows * GROUP
    row = tl.minimum(packed // GROUP, rows - 1)
    node, nodes = row, rows
    reach = tl.minimum(rows, (tile * BLOCK_Q + BLOCK_Q - 1) // GROUP + 1)  # nodes that it can see
    if first_node is not None:
        node = tl.where(first_node > 0, first_node + row, 0)
        nodes = tl.where(first_node > 0, first_node + rows, 1)
        reach = nodes
    context = tl.maximum(tl.load(seq_lens_ptr + request) - nodes, 0)  # dummy runs can be shorter
    head = kv_head * GROUP + packed % GROUP
    column = tl.arange(0, PADDED_HEAD)[None, :]
    in_head = column < HEAD
    query_at = query_ptr + ((start + row) * query_stride + head * query_head_stride)[:, None]
    query = tl.load(query_at + column, in_head, 0.0).to(output_ptr.dtype.element_ty)
    queries: tl.tuple = (query,)
    if ROPE_DIM > 0:
        q_pe_at = q_pe[0] + ((start + row) * q_pe[1] + head * q_pe[2])[:, None]
        queries = (query, tl.load(q_pe_at + tl.arange(0, ROPE_DIM)[None, :]).to(query.dtype))
    out_column, in_out, by_value = column, in_head, ()
    if HEAD_V != HEAD:
        out_column = tl.arange(0, PADDED_HEAD_V)[None, :]
        in_out = out_column < HEAD_V
        by_value = (out_column, in_out)  # type: ignore[assignment]
    scale, value_scale = SCALE, 1.0
    for index in tl.static_range(len(scales)):
        factor = tl.load(scales[index] + kv_head * scale_strides[index]).to(tl.float32)
        if index == 0:
            value_scale = factor
        else:
            scale *= factor

    # The keys that any query of this tile can see, shared out among the splits in whole tiles.
    low = 0
    if WINDOW > 0:
        low = tl.maximum(context - WINDOW + 1, 0)
        horizon = (context + tl.load(depths_ptr + tree + node) - WINDOW)[:, None]
    if CHUNK > 0:
        low = context // CHUNK * CHUNK
        horizon = ((context + tl.load(depths_ptr + tree + node)) // CHUNK * CHUNK - 1)[:, None]
    if lse_ptr is not None:
        low = context + 1
    high = context + reach
    # A short context uses only half of the splits, which halves the work of merging them.
    tiles = tl.cdiv(high - low, BLOCK_K)
    share = tl.minimum(tl.cdiv(2 * tiles, splits), _SHORT_SHARE)
    share = tl.maximum(tl.cdiv(tiles, splits), share) * BLOCK_K
    low += split * share
    high = tl.minimum(high, low + share)
    entry = (start + row).to(tl.int64) * (KV_HEADS * GROUP) + head
    if low >= high:
        part = entry * splits + (offset + split)
        tl.store(lse_parts_ptr + part, float("-inf"), is_real & (splits > 1))
        return
    seen_by_all = context
    if num_trees_ptr is not None:
        is_sequence = request >= tl.load(num_trees_ptr)
        seen_by_all += tl.where(is_sequence, tile * BLOCK_Q // GROUP, 0)
        node = tl.where(is_sequence, 0, node)
    middle = low + tl.maximum(tl.minimum(seen_by_all, high) - low, 0) // BLOCK_K * BLOCK_K

    # A finite start keeps a split that sees no key clear of inf - inf.
    maximum = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E
        maximum = tl.where(split == 0, tl.maximum(sink, maximum), maximum)
        total = tl.where(split == 0, tl.exp2(sink - maximum), total)
    weighted = tl.zeros([BLOCK_Q, PADDED_HEAD_V], tl.float32)
    if lse_ptr is not None:
        maximum = tl.load(lse_ptr + head * lse_stride + start + row) * _LOG2_E
        total += 1
        weighted += tl.load(output_ptr + entry[:, None] * HEAD_V + out_column, in_out, 0.0)
    state = (maximum, total, weighted)
    head_ptr = cache_ptr + kv_head.to(tl.int64) * kv_head_stride
    columns_ptr, table_ptr = head_ptr + column, block_table_ptr + request * table_stride
    gaps = ()  # where a token's two scales lie
    if SCALED_BY_TOKEN:
        gaps = (HEAD, HEAD + _SCALE_BYTES + HEAD_V)  # type: ignore[assignment]
    paged = (head_ptr, columns_ptr, in_head, table_ptr, block_stride, token_stride, by_value, gaps)

    for first in range(low, middle, BLOCK_K):  # tiles of context alone
        key = first + tl.arange(0, BLOCK_K)
        if WINDOW + CHUNK > 0:
            visible = key[None, :] > horizon
            state = _attend_tile(
                queries, paged, key, None, visible, state, scale, SOFT_CAP, HEAD, PAGE
            )
        else:
            state = _attend_tile(
                queries, paged, key, None, None, state, scale, SOFT_CAP, HEAD, PAGE
            )

    for first in tl.range(middle, high, BLOCK_K, num_stages=1):  # tiles that reach into the tree
        key = first + tl.arange(0, BLOCK_K)
        exists = key < high
        # Context counts as the root, which every node sees.
        other = tl.where(exists, tl.maximum(key - context, 0), 0)
        words = tl.zeros([BLOCK_Q, BLOCK_K], tl.int32)
        for word in tl.static_range(WORDS):
            own = tl.load(ancestors_ptr + (tree + node) * WORDS + word)
            words = tl.where((other // 32 == word)[None, :], own[:, None], words)
        visible = exists[None, :] & (((words >> (other % 32)[None, :]) & 1) != 0)
        if num_trees_ptr is not None:
            is_earlier = exists[None, :] & (other[None, :] <= row[:, None])
            visible = tl.where(is_sequence, is_earlier, visible)
        if WINDOW + CHUNK > 0:
            position = tl.minimum(key, context) + tl.load(depths_ptr + tree + other)
            visible &= position[None, :] > horizon
        state = _attend_tile(
            queries, paged, key, exists, visible, state, scale, SOFT_CAP, HEAD, PAGE
        )

    maximum, total, weighted = state
    result = weighted * (value_scale / tl.where(total > 0, total, 1.0))[:, None]
    if splits == 1:
        tl.store(
            output_ptr + entry[:, None] * HEAD_V + out_column, result, is_real[:, None] & in_out
        )
    else:
        entry = entry * splits + (offset + split)
        tl.store(
            partial_ptr + entry[:, None] * HEAD_V + out_column, result, is_real[:, None] & in_out
        )
        tl.store(lse_parts_ptr + entry, maximum + tl.log2(total), is_real)
