"""A large DFlash drafter runs in fp8, and so does its copy of the LM head.

Drafts change only the speed, so no rounding of the drafter's can reach an answer. The copy takes
about the memory that the drafter's weights give up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.graft.tree")

# In a narrower drafter, the kernels that round each input would cost what the weights save.
_LEAST_HIDDEN_SIZE = 2048
_LOAD_FORMATS = ("auto", "safetensors", "ipc_cache")  # Some others bypass the rounding.


def quantize_drafter(config: VllmConfig) -> None:
    """The drafter's configuration gets vLLM's own options for fp8, where those pay."""
    if not _pays(config):
        return
    spec = config.speculative_config
    spec.quantization = spec.draft_model_config.quantization = "fp8_per_channel"
    spec.draft_lm_head_quantization = "fp8"
    logger.info("graft: the drafter runs in fp8. --quantize-drafter off keeps its own precision.")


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
        and not (target.enable_sleep_mode or config.weight_transfer_config)  # which load again
        and current_platform.is_device_capability(90)
    )
