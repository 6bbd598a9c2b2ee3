"""When a drafter with sparse attention branches, each row passes for a request of its own.

Uses vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadata
Uses vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder
Uses vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.worker.utils import AttentionGroup

from graft.experimental.tree.interface.kernels import select_on_paths

from .attention import BranchAttention


class SparseBranches:
    def __init__(self, groups: list[AttentionGroup], attention: BranchAttention) -> None:
        self.attention = attention
        self.builders = [(each.layer_names, _widened(each, attention.width)) for each in groups]

    def describe(self, chain: dict[str, Any], slot_mappings: dict[str, Tensor]) -> dict[str, Any]:
        """The chain's metadata, for one row a request, is widened to the current pass."""
        assert self.attention.current
        width, lengths = self.attention.width, self.attention.current.seq_lens
        rows, device = len(lengths) * width, lengths.device
        ends = (lengths[:, None] + torch.arange(1 - width, 1, device=device)).clamp(0).int()
        by_layer: dict[str, Any] = {}
        for names, builder in self.builders:
            stock = chain[names[0]]
            longest = stock.max_seq_len + self.attention.drafted.size
            batch = CommonAttentionMetadata(
                query_start_loc=torch.arange(rows + 1, dtype=torch.int32, device=device),
                query_start_loc_cpu=torch.arange(rows + 1, dtype=torch.int32),
                seq_lens=ends.flatten(),
                num_reqs=rows,
                num_actual_tokens=rows,
                max_query_len=1,
                max_seq_len=min(longest, builder.vllm_config.model_config.max_model_len),
                block_table_tensor=stock.block_table[: len(lengths)].repeat_interleave(width, 0),
                slot_mapping=slot_mappings[names[0]][:rows],
            )
            by_layer |= dict.fromkeys(names, builder.build(0, batch))
        return by_layer

    def select(
        self, layer: Any, top_k: Callable[..., None], scores: Tensor, ends: Tensor, ids: Tensor
    ) -> bool:
        """Each row selects from its own branch. The arguments are those of `LayerState.select`."""
        if (current := self.attention.current) is None:
            return False
        longest = get_forward_context().attn_metadata[layer.prefix].max_seq_len
        trees = (current.query_start_loc, self.attention.drafted, current.first_node)
        select_on_paths(top_k, scores, ends, ids, longest, *trees)
        return True


def _widened(group: AttentionGroup, width: int) -> AttentionMetadataBuilder:
    """The group's metadata builder is remade for W times as many requests and no drafts."""
    stock = group.get_metadata_builder()
    config = copy.copy(stock.vllm_config)
    config.speculative_config, config.scheduler_config = None, copy.copy(config.scheduler_config)
    config.scheduler_config.max_num_seqs *= width
    options = {}
    if stock.requires_block_table_width:
        options["block_table_width"] = stock.expanded_block_table_buffer.shape[1]
    return type(stock)(stock.kv_cache_spec, group.layer_names, config, stock.device, **options)
