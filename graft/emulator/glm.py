"""GLM-5.3-Flash runs in float32, but for its indexer's keys and queries, which are bfloat16.

Uses vllm.models.glm5next.common.attention.Indexer
"""

import functools
from typing import Any

from torch import Tensor
from vllm.models.glm5next.common import attention
from vllm.models.glm5next.nvidia import sparse_indexer

from graft.emulator import hyper_connections, indexer, kda


@functools.cache
def install() -> None:
    hyper_connections.install()
    kda.install_for_glm()
    indexer.stand_in_for(sparse_indexer)
    quantize, loaded = attention.fwht128_quant_fp8, attention.Indexer.process_weights_after_loading
    select = sparse_indexer.SparseAttnIndexerKpool.forward_cuda

    def after_loading(self: Any) -> None:
        loaded(self)
        self.index_kpool_compress_gate.data = self.index_kpool_compress_gate.data.float()

    def in_bfloat16(
        self: Any, hidden: Tensor, q: Tensor, k: Tensor, *args: Any, gate_score: Tensor, **more: Any
    ) -> Tensor:
        return select(
            self, hidden, q, k.bfloat16(), *args, gate_score=gate_score.bfloat16(), **more
        )

    attention.Indexer.process_weights_after_loading = after_loading
    attention.fwht128_quant_fp8 = lambda queries: quantize(queries.bfloat16())
    sparse_indexer.SparseAttnIndexerKpool.forward_cuda = in_bfloat16
