"""Finds the target's layers that use the KV cache.

Uses vllm.v1.worker.gpu.spec_decode.speculator.DraftModelSpeculator
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def target_layers(runner: GPUModelRunner) -> dict[str, tuple[Attention, int]]:
    """Each layer and its KV group, by name. The drafter's layers only ever see a chain."""
    layers = runner.compilation_config.static_forward_context
    return {
        name: (layers[name], group.kv_cache_group_id)
        for groups in runner.attn_groups
        for group in groups
        for name in group.layer_names
        if name not in runner.speculator.draft_attn_layer_names
    }
