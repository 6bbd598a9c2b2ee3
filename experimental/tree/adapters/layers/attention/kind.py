"""A batch's trees go to a tree backend, and its other requests to vLLM's attention backend.

Uses vllm.v1.attention.backends.flash_attn.FlashAttentionMetadata
Uses vllm.v1.attention.backends.triton_attn.TritonAttentionMetadata
Mirrors vllm.v1.attention.backends.flash_attn.FlashAttentionImpl.forward
Mirrors vllm.v1.attention.backends.triton_attn.TritonAttentionImpl.forward
Mirrors vllm.v1.attention.backends.flash_attn_diffkv.FlashAttentionDiffKVImpl.forward
Mirrors vllm.v1.attention.backends.triton_attn_diffkv.TritonAttentionDiffKVImpl.forward
Uses vllm.v1.attention.backends.flash_attn.FlashAttentionImpl
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from graft.engine.state import LayerState
from graft.errors import GraftError, refuse_any

from ....batch import Layout, TreeBatch
from ....layers import LayerKind
from ....layers.attention.backend import Backend, Inputs, LayerSpec, Scales
from ....layers.attention.cache import CacheTable
from ....layers.attention.hopper import HopperBackend
from ....layers.attention.portable import TritonBackend
from ....layers.rows import TreeRows
from ....trees import Trees
from .. import ONE_PATH, OR_ONE_PATH
from ..per_pass import PerPass
from .formats import KV_DTYPES, RARE_KV_DTYPES, cache_dtype_of, check_backend, is_on_flashinfer
from .rest import metadata_after, metadata_beside

_BACKENDS = (HopperBackend, TritonBackend)  # a layer gets the first that supports it


class TreeAttention(LayerKind):
    def __init__(self, trees: Trees, layout: Callable[[], Layout]) -> None:
        super().__init__(trees, layout)
        self.backends: dict[Attention, Backend] = {}
        self.cold_layers: set[Attention] = set()  # that may have kernels yet to compile
        self.per_pass = PerPass()

    @staticmethod
    def handles(layer: Any) -> bool:
        # A subclass may mask or cache in another way.
        return type(layer) is Attention and not is_on_flashinfer(layer)

    @staticmethod
    def check(layer: Attention) -> None:
        # These come first, since no other backend would mend them.
        conditions = {
            f"{layer.attn_type} attention": layer.attn_type != "decoder",
            "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
            "chunks that look back": getattr(layer.impl, "chunk_lookback", -1) >= 0,
            "heads wider than 512": max(layer.head_size, layer.head_size_v) > 512,
        }
        refuse_any(conditions, f"Trees do not work with {{}}. {ONE_PATH}")
        if layer.kv_cache_dtype not in KV_DTYPES + RARE_KV_DTYPES:
            raise GraftError(
                f"Trees do not work with a KV cache in {layer.kv_cache_dtype}. Serve without that, "
                f"{OR_ONE_PATH}"
            )
        check_backend(layer.attn_backend.get_name(), ONE_PATH)

    def join(self, layers: list[tuple[Attention, int]]) -> None:
        for layer, _ in layers:
            self.backends[layer] = backend_for(describe(layer), self.trees)
            LayerState.of(layer).attend = self.forward
            if layer.kv_cache.is_cuda:
                self.cold_layers.add(layer)
        self.caches = CacheTable.of([(layer.kv_cache, group) for layer, group in layers])

    def forward(self, layer: Attention, *inputs: Any) -> bool:
        """The inputs are those of the hook `attend`. The metadata is vLLM's backend's own."""
        (query, key, value, metadata, output), layout = inputs, self.layout()
        if metadata is None or not layout.num_trees:
            return False
        backend, tokens = self.backends[layer], layout.num_tokens
        rows, plan, rest = self.per_pass.get(metadata, lambda: self._plan(backend, metadata))
        if layout.is_any_batch:  # vLLM's backend comes first, since it writes to the trees' rows
            layer.impl.forward(layer, query, key, value, layer.kv_cache, rest, output)
        elif layer in self.cold_layers and not layout.is_on_device:
            # Warm-up may bring only whole trees, and a tree that is cut can take another kernel.
            attend(layer, backend, query[:tokens], output, rows._replace(max_query_len=1), plan)
            self.cold_layers.remove(layer)
        attend(layer, backend, query[:tokens], output, rows, plan)
        if layout.is_mixed:
            # A layer that shares another's KV has no keys of its own.
            others = (each if each is None else each[tokens:] for each in (query, key, value))
            layer.impl.forward(layer, *others, layer.kv_cache, rest, output[tokens:])
        return True

    def commit(self, batch: TreeBatch, num_sampled: Tensor) -> None:
        self.caches.commit(batch, num_sampled, self.trees)

    def _plan(self, backend: Backend, metadata: Any) -> tuple[TreeRows, Any, Any]:
        """Planning runs in the pass, not in a metadata builder, so that a CUDA graph holds it."""
        layout, rest = self.layout(), None
        if layout.is_any_batch:
            rest = metadata_beside(self.trees, metadata)
        elif layout.is_mixed:
            rest = metadata_after(layout, metadata)
        rows = TreeRows(
            metadata.query_start_loc,
            metadata.seq_lens[: layout.num_trees],
            metadata.block_table,
            backend.spec.block_size,
            layout.num_tokens,
            layout.max_query_len,
            is_on_device=layout.is_on_device,
        )
        return rows, backend.plan(rows), rest


def backend_for(spec: LayerSpec, trees: Trees) -> Backend:
    return next(each for each in _BACKENDS if each.supports(spec))(spec, trees)


def describe(layer: Attention) -> LayerSpec:
    """The spec is read from the layer's KV cache, which must exist by now."""
    cache_dtype, scales = cache_dtype_of(layer), None
    if cache_dtype and not layer.kv_cache_dtype.endswith("per_token_head"):
        own = (layer._v_scale, layer._k_scale, layer._q_scale)
        scales = Scales(*(each.expand(layer.num_kv_heads) for each in own))
    return LayerSpec(
        device=layer.kv_cache.device,
        dtype=layer.dtype,
        num_heads=layer.num_heads,
        num_kv_heads=layer.kv_cache.shape[1],
        head_size=layer.head_size,
        block_size=layer.kv_cache.shape[2],
        scale=layer.impl.scale,
        sliding_window=layer.sliding_window,
        chunk_size=getattr(layer, "attention_chunk_size", None),
        head_size_v=layer.head_size_v,
        soft_cap=layer.impl.logits_soft_cap or 0.0,
        sinks=layer.impl.sinks,
        cache_dtype=cache_dtype,
        scales=scales,
    )


def attend(
    layer: Attention, backend: Backend, query: Tensor, output: Tensor, rows: TreeRows, plan: Any
) -> None:
    backend.run(Inputs(query, layer.kv_cache, output), rows, plan)


KIND = TreeAttention
