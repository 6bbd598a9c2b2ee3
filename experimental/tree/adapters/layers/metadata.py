"""`TreeMetadataBuilder` describes a batch to layers whose stock backend must never see a tree.

That backend's builder gets only the other requests.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.forward_context import ForwardContext
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.worker.utils import AttentionGroup

from ...batch import Layout
from ...layers.rows import TreeRows
from ...trees import Trees


class TreeMetadata(NamedTuple):
    rows: TreeRows
    num_decode_tokens: int  # of all the trees, under the name by which vLLM's layers ask for it
    rest: Any  # for the requests that follow, or None. It is vLLM's unless `rows.is_on_device`.


class TreeMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, group: AttentionGroup, layout: Callable[[], Layout], trees: Trees) -> None:
        stock = group.get_metadata_builder()
        super().__init__(stock.kv_cache_spec, group.layer_names, stock.vllm_config, stock.device)
        self.plain, self.layout, self.tree_size = self.plain_builder(stock), layout, trees.size

    def plain_builder(self, stock: AttentionMetadataBuilder) -> AttentionMetadataBuilder:
        """With a builder for a server with no speculation, a step with no trees runs as there."""
        config = copy.copy(stock.vllm_config)
        config.speculative_config = None
        return type(stock)(stock.kv_cache_spec, self.layer_names, config, stock.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        batch, layout = common_attn_metadata, self.layout()
        requests, tokens = layout.num_trees, layout.num_tokens
        if layout.is_on_device:
            return self.build_any_batch(batch)
        if not requests:
            return self.plain_from(0).build(0, batch)
        rest = None
        if layout.is_mixed:
            rest = self.plain_from(requests).build(0, _after(batch, requests, tokens))
        places = (batch.query_start_loc, batch.seq_lens[:requests], batch.block_table_tensor)
        sizes = (self.kv_cache_spec.block_size, tokens, layout.max_query_len)
        return TreeMetadata(TreeRows(*places, *sizes), tokens, rest)

    def build_any_batch(self, batch: CommonAttentionMetadata) -> TreeMetadata:
        """This is for a graph that serves any batch, in which vLLM's kernels take none."""
        places = (batch.query_start_loc, batch.seq_lens, batch.block_table_tensor)
        sizes = (self.kv_cache_spec.block_size, batch.num_actual_tokens, self.tree_size)
        has_sequences = self.layout().is_any_batch
        rows = TreeRows(*places, *sizes, is_on_device=True, has_sequences=has_sequences)
        return TreeMetadata(rows, batch.num_actual_tokens, None)

    def plain_from(self, request: int) -> AttentionMetadataBuilder:
        """vLLM's builder is made ready for the batch's requests from `request` on."""
        return self.plain


def context_of_rest(context: ForwardContext) -> ForwardContext:
    """The new context gives vLLM's layers the metadata of the requests that have no tree."""
    metadata, slots = dict(context.attn_metadata), dict(context.slot_mapping)
    for name, each in context.attn_metadata.items():
        if isinstance(each, TreeMetadata):
            metadata[name], slots[name] = each.rest, _from(each.num_decode_tokens, slots.get(name))
    return dataclasses.replace(context, attn_metadata=metadata, slot_mapping=slots)


def _after(batch: CommonAttentionMetadata, requests: int, tokens: int) -> CommonAttentionMetadata:
    """The batch loses its first requests. A field that is not named here is kept as it is."""
    starts, checkpoints = batch.query_start_loc_cpu[requests:] - tokens, {}
    for request, checkpoint in (batch.mamba_prefill_checkpoints or {}).items():
        if request >= requests:
            checkpoints[request - requests] = checkpoint
    return dataclasses.replace(
        batch,
        query_start_loc=batch.query_start_loc[requests:] - tokens,
        query_start_loc_cpu=starts,
        # Copied, since a slice's alignment would make Triton compile the stock kernels again.
        seq_lens=batch.seq_lens[requests:].clone(),
        block_table_tensor=batch.block_table_tensor[requests:].clone(),
        seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[requests:],
        is_prefilling=_from(requests, batch.is_prefilling),
        req_idx=_from(requests, batch.req_idx),
        mamba_prefill_checkpoints=checkpoints or None,
        num_reqs=batch.num_reqs - requests,
        num_actual_tokens=batch.num_actual_tokens - tokens,
        max_query_len=int(starts.diff().max()),
        slot_mapping=batch.slot_mapping[tokens:],
        positions=_from(tokens, batch.positions),
        _num_computed_tokens_cache=None,
        _token_to_req_indices_cache=None,
    )


def _from(start: int, values: Any) -> Any:
    return None if values is None else values[start:]
