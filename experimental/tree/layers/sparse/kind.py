"""Has each node's indexer select from its own path, and moves both caches after the step.

Uses vllm.models.deepseek_v32.attention.DeepseekV32Attention
Uses vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache
Uses vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadata
Uses vllm.model_executor.layers.attention.sparse_mla_attention.SparseMLACommonMetadataBuilder
Mirrors vllm.model_executor.layers.sparse_attn_indexer.sparse_attn_indexer
Mirrors vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder._prepare_decode_tensors
Mirrors vllm.models.deepseek_v32.common.kernels._fp8_quant_and_cache_write
"""  # noqa: E501

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from graft.engine.state import LayerState, SelectorState
from graft.errors import refuse_any

from .. import Accepted, LayerKind
from ..attention.cache import CacheTable, compact_cache
from ..metadata import groups_of
from .paths import select_on_paths

_SCALE_BYTES = 4  # of each token in the indexer's cache
_REFUSAL = "Trees do not work with {}. Serve without that, or leave out --tree to get a chain."


class TreeSparseAttention(LayerKind):
    @staticmethod
    def handles(layer: Any) -> bool:
        # By name, since their modules are slow to import. Subclasses compress or mix their tokens.
        return type(layer).__name__ in ("DeepseekV32Attention", "DeepseekV32IndexerCache")

    @staticmethod
    def check(layer: Any) -> None: ...

    @staticmethod
    def prepare(layer: Any, config: VllmConfig) -> None:
        attention = config.attention_config
        conditions = {
            "HiSparse": attention.hisparse_config is not None,
            "sparse_mla_shard_q_mode=fuse_sp": attention.sparse_mla_shard_q_mode == "fuse_sp",
        }
        refuse_any(conditions, _REFUSAL)
        SelectorState.of().needs_all_rows = True  # a node's ancestors are in other rows
        # Such a backend takes trees of unequal sizes for prefills, and would run short ones as
        # plain causal attention.
        if getattr(layer.get_attn_backend().get_builder_cls(), "require_uniform_decodes", False):
            attention.sparse_mla_force_mqa = True

    def attach(self, runner: GPUModelRunner) -> None:
        for group in groups_of(self, runner):
            builder = group.get_metadata_builder()
            if isinstance(builder, DeepseekV32IndexerMetadataBuilder):
                builder.use_flattening = True  # so that the scores have exactly the batch's rows
                if runner.speculator.shape.is_auto:
                    builder.vllm_config = _with_sizes_on_the_device(builder.vllm_config)

    def join(self, layers: list[tuple[Any, int]]) -> None:
        caches = []
        for layer, group in layers:
            if isinstance(layer, MLAAttention):
                caches.append((layer.kv_cache[:, None], group))
            else:
                LayerState.of(layer).select = self.forward
                caches += [(region, group) for region in _regions(layer.kv_cache)]
        self.caches = CacheTable.of(caches)

    def forward(
        self,
        layer: Any,  # the indexer's cache
        top_k: Callable[..., None],  # vLLM's, or the stable one
        scores: Tensor,  # [rows that decode, columns]
        ends: Tensor,  # [rows that decode, 1]
        ids: Tensor,  # [rows that decode, k], written
    ) -> bool:
        metadata = get_forward_context().attn_metadata[layer.prefix]
        starts = metadata.decode.query_start_loc
        if self.split:
            starts = starts[: self.split.requests + 1]
        if len(starts) == 1 or metadata.decode.write_max_decode_len == 1:
            return False
        select_on_paths(top_k, scores, ends, ids, metadata.max_seq_len, starts, self.trees)
        return True

    def commit(self, accepted: Accepted, kv_slots: Tensor) -> None:
        compact_cache(self.caches, kv_slots, *accepted, self.trees)


def _regions(cache: Tensor) -> list[Tensor]:
    """An indexer's block holds all its tokens' keys, and then all their scales."""
    _, tokens, width = cache.shape
    sizes = [tokens * (width - _SCALE_BYTES), tokens * _SCALE_BYTES]
    return [region.unflatten(1, (1, tokens, -1)) for region in cache.flatten(1).split(sizes, 1)]


def _with_sizes_on_the_device(config: VllmConfig) -> VllmConfig:
    """For a builder that must not take trees to be equal just because the CPU's counts are."""
    config = copy.copy(config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.enable_adaptive_verification = True
    return config


KIND = TreeSparseAttention
