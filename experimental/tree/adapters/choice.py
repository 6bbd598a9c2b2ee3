"""`--tree auto` becomes best-first where side branches can run, and otherwise one path.

The choice shapes the KV cache, so it comes before any layer is built. architectures.json, which
scripts/sweep.py writes, lists the models whose layers were built and passed. Any other gets a path.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import current_platform

from ..shape import PATH
from .layers.attention import formats
from .layers.pooled import has_pools
from .support import Conditions, drafter_needs_path, model_needs_path, options_need_path

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.graft.tree")

ARCHITECTURES = Path(__file__).with_name("architectures.json")
_UNTRIED = ", unless --tree best-first asks for them"  # side branches not yet proven on a GPU
_PLAIN_FP8 = ("fp8", "fp8_e4m3")


def choose_tree(config: VllmConfig) -> str:
    conditions = _target_needs_path(config) | drafter_needs_path(config)
    if reasons := [name for name, holds in conditions.items() if holds]:
        why = f"side branches do not work with {'; '.join(reasons)}"
    elif not _is_listed(config):
        why = f"the layers of {config.model_config.architecture} are not known to run side branches"
    else:
        logger.info("graft: --tree auto is best-first, since these layers run side branches.")
        return "best-first"
    logger.info("graft: --tree auto is one path, since %s.", why)
    return PATH


def takes_whole_trees(config: VllmConfig) -> bool:
    """With a drafter that has an adapter, `auto` would give this target side branches."""
    return _is_listed(config) and not any(_target_needs_path(config).values())


def _is_listed(config: VllmConfig) -> bool:
    return config.model_config.architecture in json.loads(ARCHITECTURES.read_text())


def _target_needs_path(config: VllmConfig) -> Conditions:
    conditions = model_needs_path(config) | _layers_need_path(config)
    for each, _ in options_need_path(config):
        conditions |= each
    return conditions


def _has_untried_flashinfer(config: VllmConfig) -> bool:
    if not formats.gets_flashinfer(config):
        return False
    spec, is_blackwell = config.speculative_config, current_platform.has_device_capability(100)
    has_other_drafter = spec is not None and spec.method != "draft_model"  # than a standalone one
    return bool(is_blackwell or config.model_config.is_hybrid or has_other_drafter)


def _layers_need_path(config: VllmConfig) -> Conditions:
    """The layers of a listed architecture would be refused for these, once they were built."""
    model, attention = config.model_config, config.attention_config
    text, is_latent = model.hf_text_config, model.use_mla
    is_sparse, head_size = hasattr(text, "index_topk"), model.get_head_size()
    others = sorted(
        each for each in formats.backends_asked_for(config) if not formats.can_run_on(each)
    )
    is_hopper = current_platform.is_device_capability_family(90)
    is_other_gpu = current_platform.is_cuda_alike() and not is_hopper
    return {
        "block-sparse attention": hasattr(text, "index_topk_blocks"),
        f"a pooled indexer on this GPU{_UNTRIED}": has_pools(model) and is_other_gpu,
        # Only FLASHINFER_MLA_SPARSE_SM90 has that format for it.
        "a pooled indexer with a plain fp8 cache on Hopper": (
            has_pools(model) and is_hopper and config.cache_config.cache_dtype in _PLAIN_FP8
        ),
        f"--pipeline-parallel-size{_UNTRIED}": config.parallel_config.pipeline_parallel_size > 1,
        f"FlashInfer in this set-up{_UNTRIED}": _has_untried_flashinfer(config),
        "ALiBi": model.uses_alibi,
        "heads wider than 512": head_size > 512 and not is_latent,
        f"the attention backend {', '.join(others)}": others and (is_sparse or not is_latent),
        "MLA with a sliding window": is_latent and model.get_sliding_window(),
        "LoRA on a model with MLA": config.lora_config and is_latent and not is_sparse,
        "LoRA on short convolutions": config.lora_config and hasattr(text, "conv_L_cache"),
        "sparse_mla_shard_q_mode=fuse_sp": attention.sparse_mla_shard_q_mode == "fuse_sp",
    }
