"""vLLM splits a request at the chunks' ends by its rows, and a node's chunk goes by its depth.

Mirrors vllm.model_executor.layers.attention.chunked_local_attention.create_chunked_local_attention_backend
"""  # noqa: E501

from typing import Any

from vllm.model_executor.layers.attention import ChunkedLocalAttention

from ..attention.apart import TreesApart


class TreeChunkedAttention(TreesApart):
    @staticmethod
    def handles(layer: Any) -> bool:
        return type(layer) is ChunkedLocalAttention


KIND = TreeChunkedAttention
