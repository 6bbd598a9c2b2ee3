"""This module times one layer's tree attention at Qwen3-8B's shape, beside FlashAttention."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from graft.experimental.tree.adapters.layers.attention.kind import backend_for
from graft.experimental.tree.layers.attention.backend import Inputs, LayerSpec
from scripts.bench.kernels.batch import (
    COLD_BYTES,
    FLASH_SPLITS,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    PAGE,
    kv_caches,
    placed,
    random,
    shuffled_table,
)
from scripts.bench.kernels.timer import compare


def measure(batch: PositiveInt, rows: PositiveInt, context: PositiveInt) -> dict[str, float]:
    length, table = context + rows, shuffled_table(batch, context + rows)
    caches = kv_caches(-(-COLD_BYTES // (batch * length * KV_HEADS * HEAD_DIM * 4)), table.numel())
    places, trees = placed(rows, rows, table, context, room=63)  # chains, so that both agree
    query = random(batch * rows, HEADS, HEAD_DIM)
    output = torch.empty_like(query)
    options: dict[str, Any] = {"fa_version": get_flash_attn_version()}
    if options["fa_version"] == 3:
        options["num_splits"] = FLASH_SPLITS
        options["scheduler_metadata"] = get_scheduler_metadata(
            *(batch, rows, length, HEADS, KV_HEADS, HEAD_DIM, places.seq_lens),
            cu_seqlens_q=places.query_start_loc,
            page_size=PAGE,
            causal=True,
            num_splits=FLASH_SPLITS,
        )

    def stock(cache: Tensor) -> None:
        keys, values = cache.transpose(1, 2).split(HEAD_DIM, -1)
        flash_attn_varlen_func(
            *(query, keys, values, rows, places.query_start_loc, length),
            seqused_k=places.seq_lens,
            causal=True,
            block_table=table,
            out=output,
            **options,
        )

    spec = LayerSpec(query.device, query.dtype, HEADS, KV_HEADS, HEAD_DIM, PAGE, HEAD_DIM**-0.5)
    backend = backend_for(spec, trees)
    plan = backend.plan(places)

    def ours(cache: Tensor) -> None:
        backend.run(Inputs(query, cache, output), places, plan)

    return compare({"stock": stock, "graft": ours}, caches, output, max(4, len(caches)))
