"""Torch stands in for vLLM's own paged attention, which is slow under the interpreter.

Tree attention does not pass through here: it runs as its Triton kernel.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends import triton_attn, triton_attn_diffkv

from graft.errors import GraftError


def install() -> None:
    triton_attn.unified_attention = _attend
    triton_attn.triton_reshape_and_cache_flash = _write_cache
    triton_attn_diffkv.unified_attention_diffkv = _attend
    triton_attn_diffkv.triton_reshape_and_cache_flash_diffkv = _write_packed


def _write_packed(key: Tensor, value: Tensor, cache: Tensor, *others: Any) -> None:
    _write_cache(key, value, *cache.split([key.shape[2], value.shape[2]], 3), *others)


def _write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    dtype: str,
    key_scale: Tensor,
    value_scale: Tensor,
) -> None:
    (rows,) = torch.where(slots >= 0)
    block_size = key_cache.shape[1]
    places = (slots[rows] // block_size, slots[rows] % block_size)
    key_cache[places] = (key[rows] / key_scale).to(key_cache.dtype)
    value_cache[places] = (value[rows] / value_scale).to(value_cache.dtype)


def _attend(
    *,
    q: Tensor,  # [tokens, heads, head size]
    k: Tensor,  # [blocks, block size, KV heads, head size]
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],  # keys before the query's own; -1 for all
    softcap: float,
    k_descale: Tensor | None,  # [requests, KV heads], or one for all
    v_descale: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    mm_prefix_range: Tensor | None = None,  # [requests, images, 2]: first and last positions
    mm_prefix_clamp_sliding_window: bool = False,
    chunk_lookback: int = -1,
    k_scale_cache: Tensor | None = None,  # [blocks, block size, KV heads]
    v_scale_cache: Tensor | None = None,
    **unused: Any,
) -> None:
    if alibi_slopes is not None or chunk_lookback >= 0:
        raise GraftError("The emulator has no ALiBi, nor chunks that look back. Use a GPU.")
    block_size, kv_heads = k.shape[1:3]
    k_scale, v_scale = (
        1 if each is None else torch.atleast_2d(each)[0, :, None] for each in (k_descale, v_descale)
    )
    spans = pairwise(cu_seqlens_q.tolist())
    requests = zip(spans, seqused_k.tolist(), block_table, strict=False)
    for request, ((start, end), length, blocks) in enumerate(requests):
        if start == end:
            continue
        query_positions = torch.arange(length - (end - start), length)
        first = max(0, int(query_positions[0]) - window_size[0]) if window_size[0] >= 0 else 0
        key_positions = torch.arange(first, length)
        places = (blocks[key_positions // block_size], key_positions % block_size)

        queries = q[start:end].unflatten(1, (kv_heads, -1))
        if k_scale_cache is not None and v_scale_cache is not None:
            k_scale, v_scale = k_scale_cache[places][..., None], v_scale_cache[places][..., None]
        keys = k[places][..., : q.shape[2]].float() * k_scale
        values = v[places][..., : out.shape[2]].float() * v_scale
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * softmax_scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = query_positions[:, None] - key_positions
        is_hidden = (distance < 0) & causal
        if window_size[0] >= 0:
            is_hidden |= distance.abs() > window_size[0]
        if mm_prefix_range is not None:
            in_image = _share_an_image(query_positions, key_positions, mm_prefix_range[request])
            # Without the clamp, vLLM passes only the images that fit in the window.
            if mm_prefix_clamp_sliding_window and window_size[0] >= 0:
                in_image &= distance <= window_size[0]
            is_hidden &= ~in_image
        scores.masked_fill_(is_hidden, -torch.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.view(kv_heads, -1, 1, 1))
        weights = (scores - total).exp()
        out[start:end] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)


def _share_an_image(queries: Tensor, keys: Tensor, images: Tensor) -> Tensor:
    """The [queries, keys] mask is true where both positions lie in the same image."""
    first, last = images.T[:, :, None, None]
    rows = queries[:, None]
    return ((first <= torch.minimum(rows, keys)) & (torch.maximum(rows, keys) <= last)).any(0)
