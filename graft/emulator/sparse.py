"""Sparse MLA attends in torch here. All else is what vLLM's own backends share."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend

from graft.emulator.latent import attend

_MOST_DECODE_ROWS = 8  # of a request, or as many as its drafts need. More make a prefill.


class _Builder(common.SparseMLACommonMetadataBuilder):
    metadata_cls = common.SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._init_reorder_batch_threshold(_MOST_DECODE_ROWS, supports_spec_as_decode=True)


class _Attention(common.SparseMLACommonImpl):
    group_conversion_decode_only = True

    def _forward_mqa_kernel(
        self,
        q: Any,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:
        tokens, _ = common.flat_kv_row_view(kv_cache, block_size)
        rows = zip(torch.cat(q, 2), topk_indices, valid_counts, strict=True)
        sizes = (self.scale, self.kv_lora_rank)
        return torch.stack([attend(row, tokens[ids[:n]], *sizes) for row, ids, n in rows]), None


class EmulatedSparseBackend(FlashMLASparseBackend):
    @staticmethod
    def get_builder_cls() -> type[_Builder]:
        return _Builder

    @staticmethod
    def get_impl_cls() -> type[_Attention]:
        return _Attention
