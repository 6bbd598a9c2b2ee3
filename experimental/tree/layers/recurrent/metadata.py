"""Describes a batch to the recurrent layers: its trees, and the rest as if nothing were drafted.

vLLM's own route for drafts needs a state for each. So its builder is made for a server with no
speculation, and never sees a tree. A step with no trees then runs as it does on such a server.
"""

import copy
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

from .. import LayerKind
from .tensors import TreeRows


class TreeMetadata(NamedTuple):
    rows: TreeRows
    tokens: int  # of all the trees
    rest: Any  # vLLM's metadata for the requests that follow, or None


class TreeMetadataBuilder(AttentionMetadataBuilder):
    # With prefix caching, vLLM puts the block of each request's state here, before every build.
    mamba_aligned_state_indices: Tensor | None = None

    def __init__(self, stock: AttentionMetadataBuilder, kind: LayerKind) -> None:
        config = copy.copy(stock.vllm_config)
        config.speculative_config = None
        arguments = (stock.kv_cache_spec, stock.layer_names, config, stock.device)
        super().__init__(*arguments)
        self.plain, self.kind = type(stock)(*arguments), kind
        self._cudagraph_support = stock._cudagraph_support
        self.supports_update_block_table = True

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        batch, split = common_attn_metadata, self.kind.split
        requests, tokens, most = batch.num_reqs, batch.num_actual_tokens, batch.max_query_len
        if split:
            requests, tokens, most = split.requests, split.tokens, split.rows or most
        elif not 1 < most <= self.kind.trees.size:  # a dummy run has only trees, or none
            requests = 0
        if not requests:
            return self._plain_from(0).build(0, batch)
        rest = None
        if split and split.is_mixed:
            rest = self._plain_from(requests).build(0, _after(batch, requests, tokens))
        places = (batch.query_start_loc, batch.seq_lens[:requests], batch.block_table_tensor)
        return TreeMetadata(TreeRows(*places, self.kv_cache_spec.block_size, most), tokens, rest)

    def update_block_table(self, metadata: Any, blk_table: Tensor, slot_mapping: Tensor) -> Any:
        """The metadata of another group of such layers, for this group."""
        if not isinstance(metadata, TreeMetadata):
            return self._plain_from(0).update_block_table(metadata, blk_table, slot_mapping)
        rows, tokens, rest = metadata
        if rest is not None:
            first = len(rows.lengths)
            own = (blk_table[first:].clone(), slot_mapping[tokens:])
            rest = self._plain_from(first).update_block_table(rest, *own)
        return TreeMetadata(rows._replace(block_table=blk_table), tokens, rest)

    def _plain_from(self, request: int) -> AttentionMetadataBuilder:
        blocks = self.mamba_aligned_state_indices
        if request and blocks is not None:
            blocks = blocks[request:].clone()
        self.plain.mamba_aligned_state_indices = blocks
        return self.plain


def _after(batch: CommonAttentionMetadata, requests: int, tokens: int) -> CommonAttentionMetadata:
    starts = batch.query_start_loc_cpu[requests:] - tokens
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[requests:] - tokens,
        query_start_loc_cpu=starts,
        # Copied, since a slice's alignment would make Triton compile the stock kernels again.
        seq_lens=batch.seq_lens[requests:].clone(),
        block_table_tensor=batch.block_table_tensor[requests:].clone(),
        seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[requests:],
        is_prefilling=batch.is_prefilling[requests:],
        num_reqs=batch.num_reqs - requests,
        num_actual_tokens=batch.num_actual_tokens - tokens,
        max_query_len=int(starts.diff().max()),
        max_seq_len=batch.max_seq_len,
        slot_mapping=batch.slot_mapping[tokens:],
    )
