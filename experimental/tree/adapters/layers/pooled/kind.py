"""Each node selects among the pools of its own path, and attends to that path's last tokens.

vLLM first updates the ring and the pools from the nodes, as if they were a chain. That reaches only
what lies past the context, which is written again before it is read.

Uses vllm.models.glm5next.common.attention.Indexer
Uses vllm.models.glm5next.common.attention.Glm5NextTailCache.get_kv_cache_config
Mirrors vllm.models.glm5next.nvidia.sparse_indexer.sparse_attn_indexer_kpool
Mirrors vllm.models.glm5next.nvidia.ops.kpool_compress._kpool_decode_update_batched_kernel
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV32IndexerMetadata,
    DeepseekV32IndexerMetadataBuilder,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import LayerState

from ....batch import Layout, TreeBatch
from ....layers import LayerKind
from ....layers.pools import PoolCache, accepted_chains, follow_paths, score_pools
from ....layers.sparse import map_back
from ..sparse.kind import flattening

_POOLS, _RING = "Glm5NextIndexerCache", "Glm5NextTailCache"  # whose module is slow to import


class _Builder(DeepseekV32IndexerMetadataBuilder):
    def __init__(self, stock: Any, layout: Callable[[], Layout]) -> None:
        self.__dict__ = dict(vars(stock))
        self.layout = layout

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DeepseekV32IndexerMetadata:
        layout = self.layout()
        # The update groups the rows by request, and only the device knows unequal trees' sizes.
        self.use_adaptive_verification = layout.num_tokens < layout.num_trees * layout.max_query_len
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if layout.num_trees:  # or a short context's rows would select all earlier rows, unscored
            selected = self.vllm_config.model_config.hf_text_config.index_topk
            metadata.max_seq_len = max(metadata.max_seq_len, selected + 1)
        return metadata


class TreePools(LayerKind):
    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer).__name__ in (_POOLS, _RING)

    def metadata_builder(self, group: AttentionGroup) -> Any:
        builder = group.get_metadata_builder()
        is_ring = not isinstance(builder, DeepseekV32IndexerMetadataBuilder)
        return None if is_ring else _Builder(flattening(builder), self.layout)

    def attach(self, runner: GPUModelRunner) -> None:
        indexers = (each for each in runner.model.modules() if hasattr(each, "indexer_op"))
        self.indexers = {each.k_cache: each for each in indexers}
        self.most_rows = min(runner.max_num_tokens, runner.max_num_reqs * self.trees.size)

    def join(self, layers: list[tuple[Any, int]]) -> None:
        from vllm.models.glm5next.nvidia.ops import kpool_compress

        self.ops, self.caches = kpool_compress, {}
        for layer, indexer in self.indexers.items():
            LayerState.of(layer).select, ring = self.forward, indexer.tail_cache.kv_cache
            recorded = ring.new_zeros(self.most_rows, 2, indexer.head_dim)
            places = ring.new_zeros(self.most_rows, 3, dtype=torch.int64)
            page = layer.kv_cache.shape[1]
            self.caches[layer] = PoolCache(indexer.index_kpool, ring, page, recorded, places)

    def forward(self, layer: Any, *inputs: Any) -> bool:
        """The layer is the indexer's cache, and the inputs are those of the patch select_pools."""
        if not (num_trees := self.layout().num_trees):
            return False
        top_k, scores, ends, ids, (queries, weights, keys, gates, positions) = inputs
        indexer, cache = self.indexers[layer], self.caches[layer]
        by_layer = get_forward_context().attn_metadata
        metadata, ring = by_layer[layer.prefix], by_layer[indexer.tail_cache.prefix]
        starts = metadata.decode.query_start_loc[: num_trees + 1]
        places = (positions, ring.slot_mapping, ends, metadata.decode.block_table, starts)
        paths = follow_paths(cache, keys, gates, *places, self.trees)
        pooled, scales = self.ops.kpool_compress_and_write_cache(
            *(layer.kv_cache, *paths.members, indexer.index_kpool_compress_ape, cache.places),
            cache.size,
            return_compressed=True,
            write_cache=False,
        )
        score_pools(scores, queries, weights, pooled, scales, paths, cache)
        pools = ends.new_empty(len(scores), indexer.topk_tokens // cache.size)
        top_k(scores, paths.ends, 1, pools, pools.shape[1], metadata.max_seq_len)
        selected = self.ops.expand_pools_and_append_tail(pools, paths.lengths, cache.size, out=ids)
        map_back(selected, paths.places)
        return True

    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        for layer, cache in self.caches.items():
            chains = accepted_chains(cache, batch, num_sampled, self.trees)
            self.ops.kpool_decode_update_and_maybe_write_cache_batched(
                *(layer.kv_cache, cache.ring, chains.ring_slots, chains.keys, chains.gates),
                self.indexers[layer].index_kpool_compress_ape,
                *(chains.pool_slots, chains.positions, cache.size),
            )


KIND = TreePools
