"""Torch stands in for the kernels that write Kimi's MLA cache. Its MLA has no rotary part."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.models.kimi_k3.nvidia import mla

from graft.emulator import kda
from graft.emulator.latent import concat_and_cache_mla


@functools.cache
def install() -> None:
    kda.install_for_kimi()
    mla.get_mla_prefill_backend = mla_attention.get_mla_prefill_backend
    mla.fused_mla_kv_concat = _keys
    mla.fused_mla_key_concat_kv_cache_insert = _write_a_prefill
    mla.fused_mla_decode_q_concat_kv_cache_insert = _write_decodes


def _keys(k_nope: Tensor, k_pe: Tensor) -> Tensor:
    return torch.cat([k_nope, k_pe.view(len(k_pe), 1, -1).expand(-1, k_nope.shape[1], -1)], 2)


def _write(latent: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor) -> None:
    concat_and_cache_mla(latent, k_pe.flatten(1), cache, slots, scale=torch.ones(()))


def _write_a_prefill(
    q: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    latent: Tensor,
    cache: Tensor,
    slots: Tensor,
    *rope: Any,
) -> Tensor:
    _write(latent, k_pe, cache, slots)
    return _keys(k_nope, k_pe)


def _write_decodes(ql_nope: Tensor, q_pe: Tensor, *written: Tensor, **rope: Any) -> Tensor:
    _write(*written)
    return torch.cat([ql_nope, q_pe], 2)
