"""These are the KV formats and vLLM's attention backends beside which trees run.

Mirrors vllm.v1.attention.backends.triton_attn.TritonAttentionImpl._ensure_scale_caches
Mirrors vllm.v1.attention.backends.triton_attn.TritonAttentionImpl.do_kv_cache_update
Mirrors vllm.v1.attention.backends.flashinfer.FlashInferImpl.do_kv_cache_update
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from graft.errors import GraftError

from ...experiment import EXPERIMENT

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention

FLASHINFER = "FLASHINFER"
KV_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
RARE_KV_DTYPES = ("fp8_e5m2", "fp8_per_token_head", "int8_per_token_head")  # MLA has none of these


def can_run_on(backend: str) -> bool:
    """A model whose values have another size than its keys picks a variant of a backend."""
    return backend.removesuffix("_DIFFKV") in (*EXPERIMENT.attention_backends, FLASHINFER)


def check_backend(backend: str, last_remedy: str) -> None:
    """`last_remedy` is for when the user named no backend, and graft found none that would do."""
    if can_run_on(backend):
        return
    asked, remedy = get_current_vllm_config().attention_config, last_remedy
    if asked.backend_per_kind:
        remedy = "Take backend_per_kind out of --attention-config."
    elif asked.backend:
        remedy = "Leave out --attention-backend, and graft picks one that they run on."
    raise GraftError(f"Trees cannot run on the {backend} attention backend. {remedy}")


def backends_asked_for(config: VllmConfig) -> set[str]:
    asked = config.attention_config
    return {each.name for each in (asked.backend, *asked.backend_per_kind.values()) if each}


def gets_flashinfer(config: VllmConfig) -> bool:
    """Before sm_89 no other backend has an fp8 cache. Elsewhere graft does not pick FlashInfer."""
    is_only = config.cache_config.cache_dtype.startswith("fp8") and is_before(89)
    return not config.model_config.use_mla and (is_only or FLASHINFER in backends_asked_for(config))


def is_before(capability: int) -> bool:
    return current_platform.is_cuda() and not current_platform.has_device_capability(capability)


def is_on_flashinfer(layer: Attention) -> bool:
    return bool(layer.attn_backend.get_name() == FLASHINFER)


def cache_dtype_of(layer: Attention) -> torch.dtype | None:
    """The result is None for a cache that is not quantized."""
    name = layer.kv_cache_dtype
    if name == "fp8_e5m2" and is_on_flashinfer(layer):  # Triton's backend stores e4m3 for it
        return torch.float8_e5m2
    return {"fp8": torch.float8_e4m3fn, "int": torch.int8}.get(name[:3])
