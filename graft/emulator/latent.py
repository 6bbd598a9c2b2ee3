"""Torch stands in for vLLM's own MLA kernels."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend


@functools.cache
def install() -> None:
    mla_attention.get_mla_prefill_backend = lambda config: CPUSDPAMLAPrefillBackend
    # A tiny model's heads are far smaller than any that the GPU's kernels take.
    mla_attention.MLACommonBackend.supports_head_size = classmethod(lambda backend, size: True)
    for operator in (concat_and_cache_mla, gather_and_maybe_dequant_cache):
        setattr(_custom_ops, operator.__name__, operator)
    triton_mla.decode_attention_fwd = _decode


def _typed(cache: Tensor) -> Tensor:
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def _places(cache: Tensor, blocks: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return blocks[positions // cache.shape[1]], positions % cache.shape[1]


def concat_and_cache_mla(
    latent: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, *, scale: Tensor, **unused: Any
) -> None:
    (rows,) = torch.where(slots >= 0)
    cache, block_size = _typed(cache), cache.shape[1]
    entries = torch.cat([latent[rows], k_pe[rows]], 1) / scale
    cache[slots[rows] // block_size, slots[rows] % block_size] = entries.to(cache.dtype)


def gather_and_maybe_dequant_cache(
    *,
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    scale: Tensor,
    seq_starts: Tensor,
    **unused: Any,
) -> None:
    for blocks, first, start, end in zip(
        block_table, seq_starts, cu_seq_lens, cu_seq_lens[1:], strict=False
    ):
        places = _places(src_cache, blocks, first + torch.arange(end - start))
        dst[start:end] = _typed(src_cache)[places].float() * scale


def attend(query: Tensor, keys: Tensor, scale: float, width: int) -> Tensor:
    return (query @ keys.T * scale).softmax(1) @ keys[:, :width]


def _decode(
    query: Tensor,  # [rows, heads, latent and k_pe]
    cache: Tensor,  # [blocks, block size, 1, latent and k_pe]
    latents: Tensor,
    out: Tensor,
    lse: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scratch: Tensor,
    splits: int,
    scale: float,
    block_size: int,
    *,
    k_scale: Tensor,
    **unused: Any,
) -> None:
    for row, length in enumerate(lengths.tolist()):
        keys = cache[_places(cache, block_table[row], torch.arange(length))][:, 0].float()
        out[row] = attend(query[row], keys * k_scale, scale, out.shape[2])
