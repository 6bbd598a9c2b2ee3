"""The settings that trees need on a model with recurrent layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = init_logger("vllm.graft.tree")


def is_recurrent(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def conflicts(config: VllmConfig) -> dict[str, object]:
    """By name, whether each setting that trees refuse on such a model holds."""
    offload, spec = config.offload_config, config.speculative_config
    return {
        "a standalone drafter that has recurrent layers": (
            spec.method == "draft_model" and is_recurrent(spec.draft_model_config)
        ),
        "--use-replayssm": config.cache_config.use_replayssm,
        "--enable-mamba-cache-stochastic-rounding": config.mamba_config.enable_stochastic_rounding,
        "VLLM_SSM_CONV_STATE_LAYOUT=DS": is_conv_state_dim_first(),
        # The commit finds the weights of all layers by their addresses.
        "--cpu-offload-gb on a model with recurrent layers": offload.uva.cpu_offload_gb,
        "--offload-group-size on a model with recurrent layers": (
            offload.prefetch.offload_group_size
        ),
    }


def fit_blocks(config: VllmConfig) -> None:
    """With prefix caching, vLLM gives a step one new block, so a tree may not span a whole one."""
    cache, least = config.cache_config, 1 << config.num_speculative_tokens.bit_length()
    if not cache.enable_prefix_caching:
        return
    if cache.block_size < least:
        logger.info("graft: KV blocks have at least %d tokens, so that a tree fits in one.", least)
        cache.block_size, cache.user_specified_block_size = least, True
    if cache.mamba_block_size:
        cache.mamba_block_size = max(cache.mamba_block_size, least)
