"""A large DFlash drafter runs in fp8, and so does its copy of the LM head.

Drafts change only the speed, so no rounding of the drafter's can reach an answer. The copy takes
about the memory that the drafter's weights give up.

Uses vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model
Mirrors vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model._build_context_kv_buffers
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.graft.tree")

# In a narrower drafter, the kernels that round each input would cost what the weights save.
_LEAST_HIDDEN_SIZE = 2048
_FORMAT = "fp8_per_channel"
_LOAD_FORMATS = ("auto", "safetensors", "ipc_cache")  # Some others bypass the rounding.


def quantize_drafter(config: VllmConfig) -> None:
    """The drafter's configuration gets vLLM's own options for fp8, where those pay."""
    if not _pays(config):
        return
    spec = config.speculative_config
    spec.quantization = spec.draft_model_config.quantization = _FORMAT
    spec.draft_lm_head_quantization = "fp8"
    logger.info("graft: the drafter runs in fp8. --quantize-drafter off keeps its own precision.")


def fuse_context_weights(config: VllmConfig, drafter: Any) -> None:
    """In fp8, vLLM projects the context layer by layer, queries included: 0.2 ms on an H100.

    So the drafter gets back the one 16-bit matrix for every layer's keys and values.
    """
    if config.speculative_config.quantization != _FORMAT or _loads_again(config):
        return
    projections = drafter._context_qkv_projs
    if any(each.bias is not None for each in projections):
        return
    identity = torch.diag(torch.ones_like(drafter._hidden_norm_weight))
    pairs = zip(projections, drafter._context_q_sizes, strict=True)
    drafter._fused_kv_weight = torch.cat([each(identity)[0].T[queries:] for each, queries in pairs])


def _loads_again(config: VllmConfig) -> bool:
    return bool(config.model_config.enable_sleep_mode or config.weight_transfer_config)


def _pays(config: VllmConfig) -> bool:
    """Only one Hopper GPU has been timed. LoRA wraps the head, and a float32 head has no copy."""
    target, drafter = config.model_config, config.speculative_config.draft_model_config
    loading = config.speculative_config.draft_load_config or config.load_config
    return (
        drafter.architecture == "DFlashDraftModel"
        and drafter.quantization is None
        and drafter.get_hidden_size() >= _LEAST_HIDDEN_SIZE
        and drafter.dtype == target.dtype == target.head_dtype == torch.bfloat16
        and config.parallel_config.world_size == 1
        and config.lora_config is None
        and loading.load_format in _LOAD_FORMATS
        and not _loads_again(config)
        and current_platform.is_device_capability(90)
    )
