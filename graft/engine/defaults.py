"""Where the user left a choice to vLLM, graft makes one with which the server can start.

Uses vllm.platforms.cuda.CudaPlatformBase
"""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from graft.experiments import Experiment

logger = logging.getLogger("vllm.graft.defaults")


def attention_backend(
    experiments: list[Experiment], layer: AttentionSelectorConfig, heads: int | None
) -> AttentionBackendEnum | None:
    """vLLM's favourite among the experiments' backends wins. None leaves the choice to vLLM."""
    from vllm.platforms import current_platform

    choosy = [each for each in experiments if each.attention_backends]
    if not (choosy and current_platform.is_cuda()):
        return None
    capability = current_platform.get_device_capability()
    valid, _ = current_platform.get_valid_backends(capability, layer, heads)
    ranked = [each.backend for each in sorted(valid, key=lambda each: each.priority)]
    if str(layer.kv_cache_dtype).startswith("fp8") and capability.to_int() < 89:
        return None  # Triton's backend is listed, and then refuses
    for backend in ranked:
        if all(backend.name in each.attention_backends for each in choosy):
            if backend is ranked[0]:
                return None
            reason = f"--{choosy[0].switch} cannot use {ranked[0].name}"
            _say(f"attention runs on {backend.name}, since {reason}")
            return backend
    return None


def why_not_experts(experiments: list[Experiment], experts: type) -> str | None:
    for experiment in experiments:
        if reason := experiment.why_not_experts(experts):
            _say(f"the MoE backend {experts.__name__} is passed over: it {reason}")
            return f"it {reason}"
    return None


def fit_context(config: VllmConfig) -> None:
    """A drafter takes memory from the KV cache, which may then not hold the model's full length."""
    model = config.model_config
    if config.speculative_config is not None and model.original_max_model_len is None:
        model.original_max_model_len = -1  # as `--max-model-len auto` sets it
        _say("with no --max-model-len, the context is shortened if the GPU cannot hold it")


@functools.cache
def _say(choice: str) -> None:
    """A choice is logged once, although every layer comes to it."""
    logger.info("graft: %s.", choice)
