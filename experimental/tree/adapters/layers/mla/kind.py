"""A batch's trees go to a tree backend, and its other requests to vLLM's MLA backend.

Uses vllm.model_executor.layers.attention.Attention
Mirrors vllm.model_executor.layers.attention.mla_attention.MLAAttention.forward_impl
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import LayerState
from graft.errors import refuse_any

from ....batch import Layout, TreeBatch
from ....layers import LayerKind
from ....layers.attention.backend import Backend, Inputs, LayerSpec, Scales
from ....layers.attention.cache import CacheTable
from ....layers.attention.portable import TritonBackend
from ....layers.rows import TreeRows
from ....trees import Trees
from .. import ONE_PATH, OR_ONE_PATH, drafter_layers
from ..attention.formats import KV_DTYPES, cache_dtype_of
from ..metadata import TreeMetadata, TreeMetadataBuilder
from ..per_pass import PerPass
from .flash import FlashBackend

_REFUSAL = f"Trees do not work with {{}}. {ONE_PATH}"
_WITHOUT_LORA = f"Trees do not work with {{}}. Serve without --enable-lora, {OR_ONE_PATH}"


class TreeLatentAttention(LayerKind):
    def __init__(self, trees: Trees, layout: Callable[[], Layout]) -> None:
        super().__init__(trees, layout)
        self.backends: dict[MLAAttention, Backend] = {}
        self.per_pass = PerPass()

    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) is MLAAttention and not layer.use_sparse

    @staticmethod
    def check(layer: MLAAttention) -> None:
        conditions = {
            f"MLA on a KV cache in {layer.kv_cache_dtype}": layer.kv_cache_dtype not in KV_DTYPES,
            "MLA with a sliding window": getattr(layer, "sliding_window", None) is not None,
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

    def metadata_builder(self, group: AttentionGroup) -> TreeMetadataBuilder:
        return TreeMetadataBuilder(group, self.layout, self.trees)

    def attach(self, runner: GPUModelRunner) -> None:
        """A drafter's first pass takes the target's metadata. Branches may take its others."""
        self.dtype, chains = runner.dtype, self.trees.as_chains()
        layers = runner.compilation_config.static_forward_context
        for layer in (layers[name] for name in drafter_layers(runner)):
            if self.handles(layer):
                self.backends[layer] = _backend_for(layer, chains, runner.speculator.dtype)
                LayerState.of(layer).attend_otherwise = self.forward

    def join(self, layers: list[tuple[MLAAttention, int]]) -> None:
        for layer, _ in layers:
            self.backends[layer] = _backend_for(layer, self.trees, self.dtype)
            LayerState.of(layer).attend = self.forward
        self.caches = CacheTable.of([(layer.kv_cache[:, None], group) for layer, group in layers])

    def forward(self, layer: MLAAttention, *inputs: Any) -> bool:
        """The inputs are those of the hook `attend`, with the latent and `k_pe` for K and V."""
        query, latent, k_pe, metadata, output = inputs
        if not isinstance(metadata, TreeMetadata):
            return False
        (rows, tokens, rest), backend = metadata, self.backends[layer]
        plan = self.per_pass.get(rows, lambda: backend.plan(rows))
        attend_latent(layer, backend, query[:tokens], output, rows, plan)
        if rest is not None:
            others = (each[tokens:] for each in (query, latent, k_pe))
            layer.forward_impl(*others, layer.kv_cache, rest, output[tokens:])
        return True

    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        self.caches.commit(batch, num_sampled, self.trees)


def describe_latent(layer: MLAAttention, dtype: torch.dtype) -> LayerSpec:
    """The spec is read from the layer's KV cache, which must exist by now."""
    cache_dtype, scales = cache_dtype_of(layer), None
    if cache_dtype:
        own = (layer._k_scale, layer._k_scale, layer._q_scale)
        scales = Scales(*(each.expand(1) for each in own))
    return LayerSpec(
        device=layer.kv_cache.device,
        dtype=dtype,
        num_heads=layer.impl.num_heads,
        num_kv_heads=1,
        head_size=layer.kv_lora_rank,
        block_size=layer.kv_cache.shape[1],
        scale=layer.scale,
        rope_dim=layer.qk_rope_head_dim,
        cache_dtype=cache_dtype,
        scales=scales,
    )


def attend_latent(
    layer: MLAAttention, backend: Backend, query: Tensor, output: Tensor, rows: TreeRows, plan: Any
) -> None:
    """The backend runs between the layer's projections to and from the latent."""
    attend_absorbed(
        layer, backend, layer._prepare_mqa_query(query, qrep_decode=False), output, rows, plan
    )


def attend_absorbed(
    layer: MLAAttention, backend: Backend, parts: Any, output: Tensor, rows: TreeRows, plan: Any
) -> None:
    """`parts` is the query in the latent's space and `q_pe`, as a pair or side by side."""
    if not isinstance(parts, tuple):
        parts = parts.split([layer.kv_lora_rank, layer.qk_rope_head_dim], 2)
    (ql_nope, q_pe), cache = parts, layer.kv_cache[:, None]
    latents = output.new_empty(ql_nope.shape)
    backend.run(Inputs(ql_nope, cache, latents, q_pe), rows, plan)
    layer._v_up_proj(latents, output[: len(latents)])


def _backend_for(layer: MLAAttention, trees: Trees, dtype: torch.dtype) -> Backend:
    spec = describe_latent(layer, dtype)
    is_flash = layer.attn_backend.get_name() == "FLASH_ATTN_MLA" and FlashBackend.supports(spec)
    return FlashBackend(spec, trees) if is_flash else TritonBackend(spec, trees)


KIND = TreeLatentAttention
