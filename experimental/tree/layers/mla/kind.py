"""Sends a batch's trees to the tree kernel, and its other requests to vLLM's MLA backend.

Uses vllm.model_executor.layers.attention.Attention
Mirrors vllm.model_executor.layers.attention.mla_attention.MLAAttention.forward_impl
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from graft.engine.state import LayerState
from graft.errors import refuse_any

from ...trees import Trees
from .. import Accepted, LayerKind
from ..attention.cache import CacheTable, compact_cache
from ..attention.kernel import tree_attention
from ..attention.kind import KV_DTYPES
from ..metadata import TreeMetadata, TreeMetadataBuilder, groups_of
from ..per_pass import PerPass
from ..rows import TreeRows
from .flash import FlashContexts

_REFUSAL = "Trees do not work with {}. Leave out --tree to get a chain."
_WITHOUT_LORA = (
    "Trees do not work with {}. Serve without --enable-lora, or leave out --tree to get a chain."
)


class TreeLatentAttention(LayerKind):
    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        self.shared = PerPass()

    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) is MLAAttention and not layer.use_sparse

    @staticmethod
    def check(layer: MLAAttention) -> None:
        conditions = {
            f"MLA on a KV cache in {layer.kv_cache_dtype}": layer.kv_cache_dtype not in KV_DTYPES,
            "MLA with a sliding window": layer.sliding_window is not None,
            "MLA with a latent wider than 512": layer.kv_lora_rank > 512,
            f"MLA with {layer.qk_rope_head_dim} rotary dimensions": (
                layer.qk_rope_head_dim not in (16, 32, 64, 128)
            ),
        }
        refuse_any(conditions, _REFUSAL)

    @staticmethod
    def prepare(layer: MLAAttention, config: VllmConfig) -> None:
        # Its projections run once for the trees and once for the rest, and LoRA counts rows from 0.
        refuse_any({"LoRA on a model with MLA": config.lora_config}, _WITHOUT_LORA)

    def attach(self, runner: GPUModelRunner) -> None:
        self.drafter_layers: set[str] = runner.speculator.draft_attn_layer_names
        self.chains = _chains_like(self.trees)
        layers = runner.compilation_config.static_forward_context
        for group in groups_of(self, runner):
            group.metadata_builders = [TreeMetadataBuilder(group, self)]
            # A drafter's first pass takes the target's metadata. Branches may take its others.
            for name in self.drafter_layers.intersection(group.layer_names):
                LayerState.of(layers[name]).attend_otherwise = self.forward

    def join(self, layers: list[tuple[MLAAttention, int]]) -> None:
        for layer, _ in layers:
            LayerState.of(layer).attend = self.forward
        self.caches = CacheTable.of([(layer.kv_cache[:, None], group) for layer, group in layers])

    def forward(
        self,
        layer: MLAAttention,
        query: Tensor,  # [tokens, heads, head size]
        latent: Tensor,
        tail: Tensor,
        metadata: Any,
        output: Tensor,  # [tokens, heads * value size]
    ) -> bool:
        if not isinstance(metadata, TreeMetadata):
            return False
        rows, tokens, rest = metadata
        trees = self.chains if layer.layer_name in self.drafter_layers else self.trees
        batch = (rows.block_table, rows.starts, rows.lengths, trees)
        has_flash = layer.attn_backend.get_name() == "FLASH_ATTN_MLA"
        contexts = functools.partial(self._contexts, rows) if has_flash else None
        sizes = {"max_rows": rows.most, "mean_rows": rows.mean}
        attend_latent(layer, query[:tokens], output, *batch, contexts=contexts, **sizes)
        if rest is not None:
            inputs = (each[tokens:] for each in (query, latent, tail))
            layer.forward_impl(*inputs, layer.kv_cache, rest, output[tokens:])
        return True

    def commit(self, accepted: Accepted, kv_slots: Tensor) -> None:
        compact_cache(self.caches, kv_slots, *accepted, self.trees)

    def _contexts(self, rows: TreeRows, *tensors: Tensor) -> FlashContexts:
        return self.shared.get(lambda: FlashContexts(rows, *tensors), rows)


def attend_latent(
    layer: MLAAttention,
    query: Tensor,
    output: Tensor,
    *batch: Any,
    contexts: Callable[..., FlashContexts] | None = None,
    **options: Any,
) -> None:
    """`tree_attention` on the layer's cache, between its projections to and from the latent."""
    parts = layer._prepare_mqa_query(query, qrep_decode=False)
    if not isinstance(parts, tuple):  # in fp8
        parts = parts.split([layer.kv_lora_rank, layer.qk_rope_head_dim], 2)
    cache, scales = layer.kv_cache[:, None], []
    if layer.kv_cache_dtype.startswith("fp8"):
        cache, scales = cache.view(torch.float8_e4m3fn), [layer._k_scale, layer._k_scale]
        scales += [layer._q_scale] if parts[0].dtype == cache.dtype else []
    options |= {"tail": parts[1], "scales": tuple(scale.expand(1) for scale in scales)}
    latents = query.new_empty(parts[0].shape)
    if contexts:
        inputs = (parts[0], parts[1], layer.kv_cache)
        options["prior"] = contexts(*inputs).attend(*inputs, latents, layer.scale)
    tree_attention(parts[0], cache, latents, *batch, scale=layer.scale, **options)
    layer._v_up_proj(latents, output[: len(query)])


def _chains_like(trees: Trees) -> Trees:
    """In every slot, each node follows the one before it."""
    slots, size, words = trees.ancestors.shape
    node, first = torch.arange(size)[:, None], 32 * torch.arange(words)
    ancestors = (1 << (node + 1 - first).clamp(0, 32)) - 1
    return dataclasses.replace(trees, ancestors=ancestors.to(trees.ancestors).repeat(slots, 1, 1))


KIND = TreeLatentAttention
