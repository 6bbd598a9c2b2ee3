"""This module times stable_topk beside the kernel that stock vLLM's `auto` picks."""

import functools
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.v1.worker.workspace import init_workspace_manager

from graft.topk import stable_topk
from scripts.bench.kernels.timer import microseconds_a_call

_CALLS, _COLD_BYTES = 20, 200 << 20


@functools.cache
def _stock_selector() -> SparseIndexerTopk:
    init_workspace_manager(torch.device("cuda"))
    return SparseIndexerTopk("auto")


def _stock(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    if starts is None:
        _stock_selector()(scores, ends.view(-1, 1), 1, out, out.shape[1], scores.shape[1])
    else:
        _stock_selector().forward_prefill(scores, starts, ends, out, out.shape[1])


def measure(
    phase: Literal["decode", "prefill"],
    rows: PositiveInt,
    length: PositiveInt,
    k: PositiveInt = 2048,
    scores: Literal["random", "tied"] = "random",
    cold: bool = False,
) -> dict[str, float]:
    """A step has just written its scores, so they stay in L2 if they fit, unless `cold` is set."""
    copies = min(2000, -(-_COLD_BYTES // (4 * rows * length))) if cold else 1
    buffers = torch.randn(copies, rows, length)
    buffers = (4 * buffers).round() if scores == "tied" else buffers  # about 35 values
    ends = torch.full((rows,), length, dtype=torch.int32)
    others = (torch.zeros_like(ends) if phase == "prefill" else None, ends, ends.new_empty(rows, k))
    calls = max(_CALLS, copies)
    return {
        "stock": microseconds_a_call(lambda n: _stock(buffers[n % copies], *others), calls),
        "graft": microseconds_a_call(lambda n: stable_topk(buffers[n % copies], *others), calls),
    }
