"""In a drafter's pass of W rows a request, each row attends only to its own branch.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
Uses vllm.model_executor.layers.attention.mla_attention.MLACommonMetadata
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention

from graft.experimental.tree.interface.kernels import TreeRows, Trees
from graft.experimental.tree.interface.speculators import tree_attention_for


class Pass(NamedTuple):
    query_start_loc: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]: the context, and every branch's rows so far
    first_node: int  # of this pass; 0 if the drafter writes no KV


class BranchAttention:
    def __init__(self, drafted: Trees, width: int) -> None:
        self.drafted, self.width = drafted, width
        self.current: Pass | None = None  # None in the first pass, which has no branches
        self.by_layer: dict[Attention | MLAAttention, Callable[..., None]] = {}

    def add_layer(self, layer: Attention | MLAAttention, dtype: torch.dtype) -> None:
        self.by_layer[layer] = tree_attention_for(layer, self.drafted, dtype)

    def __call__(
        self,
        layer: Attention | MLAAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: Any,
        out: Tensor,
    ) -> bool:
        if metadata is None or self.current is None:
            return False
        query_start_loc, seq_lens, first_node = self.current
        blocks = metadata.decode if isinstance(layer, MLAAttention) else metadata
        sizes = (layer.kv_cache.shape[-2], len(query), self.width)
        rows = TreeRows(query_start_loc, seq_lens, blocks.block_table, *sizes, first_node)
        self.by_layer[layer](query, out, rows)
        return True
