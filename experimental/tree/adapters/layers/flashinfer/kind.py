"""FlashInfer keeps the requests that have no tree. It plans on the host, for whole batches only.

Mirrors vllm.v1.attention.backends.flashinfer.FlashInferMetadataBuilder.build
Mirrors vllm.v1.attention.backends.flashinfer.FlashInferImpl.forward
"""

from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.worker.utils import AttentionGroup

from ..attention.apart import TreesApart
from ..attention.formats import is_on_flashinfer
from ..metadata import TreeMetadataBuilder


class _Builder(TreeMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # no graph holds FlashInfer's prefill

    def plain_builder(self, stock: AttentionMetadataBuilder) -> AttentionMetadataBuilder:
        """With no speculation it would trust the host's lengths, which count rejected nodes."""
        return stock


class TreesBesideFlashInfer(TreesApart):
    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) is Attention and is_on_flashinfer(layer)

    def metadata_builder(self, group: AttentionGroup) -> TreeMetadataBuilder:
        return _Builder(group, self.layout, self.trees)


KIND = TreesBesideFlashInfer
