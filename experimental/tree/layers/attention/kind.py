"""Sends a batch's trees to the tree kernel, and its other requests to the stock backend.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
Mirrors vllm.v1.attention.backends.flash_attn.FlashAttentionImpl.forward
Mirrors vllm.v1.attention.backends.triton_attn.TritonAttentionImpl.forward
Uses vllm.v1.attention.backends.flash_attn.FlashAttentionImpl
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention

from graft.engine.state import LayerState
from graft.errors import GraftError, refuse_any

from ... import EXPERIMENT
from ...trees import Trees
from .. import Accepted, LayerKind, Split
from ..per_pass import PerPass
from .cache import CacheTable, compact_cache
from .kernel import tree_attention
from .rest import metadata_after, metadata_beside

KV_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")


class TreeAttention(LayerKind):
    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        self.warm_layers: set[Attention] = set()
        self.shared = PerPass()

    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) is Attention  # a subclass may mask or cache in another way

    @staticmethod
    def check(layer: Attention) -> None:
        # These come first, since no other backend would mend them.
        conditions = {
            f"{layer.attn_type} attention": layer.attn_type != "decoder",
            "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
            "chunked attention": getattr(layer.impl, "chunk_lookback", -1) >= 0,
            "keys and values of different sizes": layer.head_size != layer.head_size_v,
            "heads wider than 512": layer.head_size > 512,
        }
        refuse_any(conditions, "Trees do not work with {}. Leave out --tree to get a chain.")
        if layer.kv_cache_dtype not in KV_DTYPES:
            raise GraftError(
                f"Trees do not work with a KV cache in {layer.kv_cache_dtype}. Serve without that, "
                "or leave out --tree to get a chain."
            )
        if (backend := layer.attn_backend.get_name()) not in EXPERIMENT.attention_backends:
            asked = get_current_vllm_config().attention_config
            remedy = "Leave out --tree to get a chain."  # graft found no backend that would do
            if asked.backend_per_kind:
                remedy = "Take backend_per_kind out of --attention-config."
            elif asked.backend:
                remedy = "Leave out --attention-backend, and graft picks one that they run on."
            raise GraftError(f"Trees cannot run on the {backend} attention backend. {remedy}")

    def join(self, layers: list[tuple[Attention, int]]) -> None:
        for layer, _ in layers:
            LayerState.of(layer).attend = self.forward
        self.caches = CacheTable.of([(layer.kv_cache, group) for layer, group in layers])

    def commit(self, accepted: Accepted, kv_slots: Tensor) -> None:
        compact_cache(self.caches, kv_slots, *accepted, self.trees)

    def forward(
        self,
        layer: Attention,
        query: Tensor,  # [tokens, heads, head size]
        key: Tensor,
        value: Tensor,
        metadata: Any,  # FlashAttention's or the Triton backend's
        output: Tensor,
    ) -> bool:
        if metadata is None:
            return False
        split = self.split or self._split_of_dummy(metadata)
        if split.requests == 0:
            return False

        lengths = metadata.seq_lens[: split.requests]
        batch = (metadata.block_table, metadata.query_start_loc, lengths, self.trees)
        if split.plans is not None:
            if id(metadata) not in split.rest:
                split.rest[id(metadata)] = metadata_beside(self.trees, metadata)
            # First, since it also writes to the trees' rows.
            rest = split.rest[id(metadata)]
            layer.impl.forward(layer, query, key, value, layer.kv_cache, rest, output)
            attend(layer, query[: split.tokens], output, *batch, plans=split.plans)
            return True

        if query.is_cuda and layer not in self.warm_layers:
            # Warm-up may bring only whole trees, and a tree that is cut can take another kernel.
            attend(layer, query[: split.tokens], output, *batch, max_rows=1)
            self.warm_layers.add(layer)
        sizes = {"max_rows": split.rows, "mean_rows": -(-split.tokens // split.requests)}
        attend(layer, query[: split.tokens], output, *batch, **sizes)
        if split.is_mixed:
            if id(metadata) not in split.rest:
                split.rest[id(metadata)] = metadata_after(split, metadata)
            # A layer that shares another's KV has no keys of its own.
            inputs = (
                rows if rows is None else rows[split.tokens :] for rows in (query, key, value)
            )
            layer.impl.forward(
                layer, *inputs, layer.kv_cache, split.rest[id(metadata)], output[split.tokens :]
            )
        return True

    __call__ = forward

    def _split_of_dummy(self, metadata: Any) -> Split:
        """The split for a dummy run, such as a graph's capture.

        A decode graph with several rows per request is only ever replayed for trees. A graph for
        any batch is captured with as many requests as fit, of which one might take every row.
        """
        requests, tokens = len(metadata.seq_lens), metadata.num_actual_tokens
        rows = metadata.max_query_len
        takes_any = 1 < rows == tokens and requests == min(tokens, len(self.trees.slots))
        if self.shares_graphs and takes_any:
            return self.shared.get(lambda: Split(requests, tokens, is_mixed=True, plans={}))
        all_trees = 1 < rows <= self.trees.size
        return Split(requests if all_trees else 0, tokens, is_mixed=False, rows=rows)


def attend(layer: Attention, query: Tensor, *batch: Any, **options: Any) -> None:
    """`tree_attention` with the layer's own cache and features."""
    is_fp8 = layer.kv_cache_dtype.startswith("fp8")
    tree_attention(
        query,
        layer.kv_cache.view(torch.float8_e4m3fn) if is_fp8 else layer.kv_cache,
        *batch,
        scale=layer.impl.scale,
        window=layer.sliding_window,
        soft_cap=layer.impl.logits_soft_cap,
        sinks=layer.impl.sinks,
        scales=_scales_of(layer, query) if is_fp8 else (),
        **options,
    )


def _scales_of(layer: Attention, query: Tensor) -> tuple[Tensor, ...]:
    scales = [layer._v_scale, layer._k_scale]
    if query.dtype == torch.float8_e4m3fn:
        scales.append(layer._q_scale)
    return tuple(scale.expand(layer.num_kv_heads) for scale in scales)


KIND = TreeAttention
