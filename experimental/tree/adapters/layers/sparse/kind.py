"""Each node's indexer selects from the node's own path. The commit moves both caches.

Uses vllm.models.deepseek_v32.attention.DeepseekV32Attention
Uses vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache
Uses vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadata
Uses vllm.model_executor.layers.attention.sparse_mla_attention.SparseMLACommonMetadataBuilder
Mirrors vllm.model_executor.layers.sparse_attn_indexer.sparse_attn_indexer
Mirrors vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder._prepare_decode_tensors
Mirrors vllm.model_executor.layers.attention.sparse_mla_attention.SparseMLACommonImpl.forward_mqa
Mirrors vllm.models.deepseek_v32.common.kernels._fp8_quant_and_cache_write
"""  # noqa: E501

import copy
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import LayerState, SelectorState
from graft.errors import refuse_any

from ....batch import TreeBatch
from ....layers import LayerKind
from ....layers.attention.cache import CacheTable
from ....layers.sparse import select_on_paths
from ...config import shape_of
from .. import OR_ONE_PATH
from ..attention.formats import check_backend

_SCALE_BYTES = 4  # of each token in the indexer's cache
_REFUSAL = f"Trees do not work with {{}}. Serve without that, {OR_ONE_PATH}"


class TreeSparseAttention(LayerKind):
    @staticmethod
    def handles(layer: Any) -> bool:
        if type(layer) is MLAAttention:
            return bool(layer.use_sparse)
        # By name, since their modules are slow to import. Subclasses compress or mix their tokens.
        return type(layer).__name__ in ("DeepseekV32Attention", "DeepseekV32IndexerCache")

    @staticmethod
    def check(layer: Any) -> None:
        if isinstance(layer, MLAAttention):
            remedy = f"Give --kv-cache-dtype fp8_ds_mla, {OR_ONE_PATH}"
            check_backend(layer.get_attn_backend().get_name(), remedy)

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

    def metadata_builder(self, group: AttentionGroup) -> Any:
        builder = group.get_metadata_builder()
        is_indexer = isinstance(builder, DeepseekV32IndexerMetadataBuilder)
        return flattening(builder) if is_indexer else builder

    def join(self, layers: list[tuple[Any, int]]) -> None:
        caches = []
        for layer, group in layers:
            if isinstance(layer, MLAAttention):
                caches.append((layer.kv_cache[:, None], group))
            else:
                LayerState.of(layer).select = self.forward
                caches += [(region, group) for region in _regions(layer.kv_cache)]
        self.caches = CacheTable.of(caches)

    def forward(self, layer: Any, *inputs: Any) -> bool:
        """The layer is the indexer's cache, and the inputs are those of `select_on_paths`."""
        if not (num_trees := self.layout().num_trees):
            return False
        (top_k, scores, ends, ids), metadata = (
            inputs,
            get_forward_context().attn_metadata[layer.prefix],
        )
        starts = metadata.decode.query_start_loc[: num_trees + 1]
        select_on_paths(top_k, scores, ends, ids, metadata.max_seq_len, starts, self.trees)
        return True

    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        self.caches.commit(batch, num_sampled, self.trees)


def flattening(stock: DeepseekV32IndexerMetadataBuilder) -> DeepseekV32IndexerMetadataBuilder:
    """With this copy of an indexer's builder, the scores have exactly the batch's rows."""
    builder = copy.copy(stock)
    builder.use_flattening = True
    if shape_of(builder.vllm_config.speculative_config).is_auto:
        builder.vllm_config = _with_sizes_on_the_device(builder.vllm_config)
    return builder


def _regions(cache: Tensor) -> list[Tensor]:
    """An indexer's block holds all its tokens' keys, and then all their scales."""
    _, tokens, width = cache.shape
    sizes = [tokens * (width - _SCALE_BYTES), tokens * _SCALE_BYTES]
    return [region.unflatten(1, (1, tokens, -1)) for region in cache.flatten(1).split(sizes, 1)]


def _with_sizes_on_the_device(config: VllmConfig) -> VllmConfig:
    """A builder with this config does not take trees to be equal because the CPU's counts are."""
    config = copy.copy(config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.enable_adaptive_verification = True
    return config


KIND = TreeSparseAttention
