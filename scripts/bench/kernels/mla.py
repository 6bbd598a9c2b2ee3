"""This module times one MLA layer's attention, at DeepSeek-V3's shape on one rank of eight."""

from collections.abc import Callable

from pydantic import PositiveInt
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from graft.experimental.tree.adapters.layers.mla.flash import FlashBackend
from graft.experimental.tree.layers.attention.backend import Backend, Inputs, LayerSpec
from graft.experimental.tree.layers.attention.portable import TritonBackend
from scripts.bench.kernels.batch import (
    COLD_BYTES,
    FLASH_SPLITS,
    PAGE,
    placed,
    random,
    shuffled_table,
)
from scripts.bench.kernels.timer import compare

_HEADS, _KV_LORA_RANK, _ROPE_DIM, _SCALE = 16, 512, 64, 0.07


def measure(batch: PositiveInt, rows: PositiveInt, context: PositiveInt) -> dict[str, float]:
    table, width = shuffled_table(batch, context + rows), _KV_LORA_RANK + _ROPE_DIM
    layers = min(60, -(-COLD_BYTES // (2 * batch * context * width)))
    caches = random(layers, table.numel(), PAGE, width)
    places, trees = placed(rows, rows, table, context)  # chains, so that all agree
    q_nope, q_pe = random(batch * rows, _HEADS, width).split([_KV_LORA_RANK, _ROPE_DIM], 2)
    output = q_nope.new_empty(q_nope.shape)
    spec = LayerSpec(output.device, output.dtype, _HEADS, 1, _KV_LORA_RANK, PAGE, _SCALE, _ROPE_DIM)
    schedule = get_scheduler_metadata(
        *(batch, rows, context + rows, _HEADS, 1, _ROPE_DIM, places.seq_lens),
        headdim_v=_KV_LORA_RANK,
        cu_seqlens_q=places.query_start_loc,
        page_size=PAGE,
        causal=True,
        num_splits=FLASH_SPLITS,
    )

    def stock(cache: Tensor) -> None:
        kv_c, k_pe = cache[:, :, None].split([_KV_LORA_RANK, _ROPE_DIM], 3)
        flash_attn_varlen_func(
            *(q_pe, k_pe, kv_c, rows, places.query_start_loc, table.shape[1] * PAGE),
            q_v=q_nope,
            seqused_k=places.seq_lens,
            block_table=table,
            softmax_scale=_SCALE,
            causal=True,
            out=output,
            scheduler_metadata=schedule,
            num_splits=FLASH_SPLITS,
            fa_version=3,
        )

    def with_backend(backend: Backend) -> Callable[[Tensor], None]:
        plan = backend.plan(places)
        return lambda cache: backend.run(Inputs(q_nope, cache[:, None], output, q_pe), places, plan)

    ours, portable = (with_backend(each(spec, trees)) for each in (FlashBackend, TritonBackend))
    kernels = {"stock": stock, "graft": ours, "portable": portable}
    return compare(kernels, caches, output, 4 * layers)
