"""A model with recurrent layers needs more of its settings before it can run trees."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from graft.errors import GraftError

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = init_logger("vllm.graft.tree")

_BLOCK_MULTIPLE = 32  # tokens, that every attention backend of trees takes
_STATE_DTYPES = ("auto", "float32", "float16", "bfloat16")  # the others have scales


def is_recurrent(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def has_kda(model: ModelConfig) -> bool:
    return model.hf_text_config.model_type.startswith(("glm5_next", "kimi_linear"))


def conflicts(config: VllmConfig) -> dict[str, object]:
    """Trees refuse these settings on a recurrent model. A true value marks one that is set."""
    offload = config.offload_config
    state_dtype = config.cache_config.mamba_ssm_cache_dtype
    return {
        "--use-replayssm": config.cache_config.use_replayssm,
        f"--mamba-ssm-cache-dtype {state_dtype}": state_dtype not in _STATE_DTYPES,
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
    cache, least = config.cache_config, _tokens_of_a_window(config)
    if cache.enable_prefix_caching:
        least = max(least, 1 << config.num_speculative_tokens.bit_length())
    if cache.block_size < least:
        logger.info("graft: KV blocks have at least %d tokens, so that a tree fits in one.", least)
        cache.block_size, cache.user_specified_block_size = least, True
    if cache.enable_prefix_caching and cache.mamba_block_size:
        cache.mamba_block_size = max(cache.mamba_block_size, least)


def _tokens_of_a_window(config: VllmConfig) -> int:
    """The KV of this many tokens is as large as a short convolution's window with its drafts.

    vLLM sizes that window without them.

    Mirrors vllm.model_executor.models.lfm2.Lfm2ForCausalLM.get_mamba_state_shape_from_config
    """
    model, cache, ranks = config.model_config, config.cache_config, config.parallel_config
    text, size = model.hf_text_config, model.dtype.itemsize
    if not hasattr(text, "conv_L_cache"):
        return 0
    channels = getattr(text, "conv_dim", text.hidden_size) // ranks.tensor_parallel_size
    rows = text.conv_L_cache - 1 + config.num_speculative_tokens
    window = rows * channels * (4 if cache.mamba_cache_dtype == "float32" else size)
    token = 2 * model.get_num_kv_heads(ranks) * model.get_head_size()
    token *= 1 if cache.cache_dtype.startswith(("fp8", "int8")) else size
    return _BLOCK_MULTIPLE * math.ceil(window / token / _BLOCK_MULTIPLE)


def check_chunks(config: VllmConfig, block_size: int) -> None:
    """vLLM waits for room for a whole block of a prompt, and forgets the row that a drafter adds.

    Mirrors vllm.v1.core.sched.scheduler.Scheduler._mamba_block_aligned_split
    """
    tokens = config.scheduler_config.max_num_batched_tokens
    needed = block_size + config.speculative_config.max_num_new_slots_for_drafting
    if config.cache_config.enable_prefix_caching and block_size <= tokens < needed:
        raise GraftError(
            f"A KV block has {block_size} tokens, and a step has no room for one beside the "
            f"drafter's row. Raise --max-num-batched-tokens to at least {needed}."
        )
