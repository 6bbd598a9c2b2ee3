"""With MLA the context is nearly all of the work, and every node sees all of it.

So a cascade leaves the context to a kernel that knows nothing of trees, and then adds each node's
own path to that kernel's output and log-sum-exp. On Hopper, nodes.cu adds them with little delay.
"""

import functools
import math
from abc import abstractmethod
from ctypes import c_float, c_int, c_longlong, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graft.engine.compiler import Kernel, compile_cubin

from ...rounding import cdiv
from ...trees import Trees
from ..rows import TreeRows
from .backend import Inputs, LayerSpec
from .hopper import HOPPER, batch_tensors, is_half_on_hopper
from .portable import TritonBackend

_SOURCE = Path(__file__).with_name("nodes.cu")
_PARAMETERS = (*[c_void_p] * 10, *[c_int] * 4, c_longlong, *[c_int] * 4, c_float)
_HEADS, _COLUMNS, _RUN = 16, 64, 8  # of a block, of a warp, and of one load


def build(dtype: torch.dtype, heads: int, latent: int, page: int, size: int, words: int) -> bytes:
    macros = {
        "IS_BFLOAT16": int(dtype == torch.bfloat16),
        "HEADS": heads,
        "LATENT": latent,
        "PAGE": page,
        "SIZE": size,
        "WORDS": words,
    }
    return compile_cubin(_SOURCE, macros, HOPPER, "a")


@functools.cache
def _load(dtype: torch.dtype, *sizes: int) -> Kernel:
    return Kernel(build(dtype, *sizes), "add_nodes", _PARAMETERS)


class CascadeBackend(TritonBackend):
    def __init__(self, spec: LayerSpec, trees: Trees, num_splits: int | None = None) -> None:
        super().__init__(spec, trees, num_splits)
        self.kernel = None
        if spec.head_size % _COLUMNS == 0 and spec.rope_dim == _COLUMNS and is_half_on_hopper(spec):
            sizes = (spec.num_heads, spec.head_size, spec.block_size, *trees.ancestors.shape[1:])
            self.kernel = _load(spec.dtype, *sizes)

    @staticmethod
    def supports(spec: LayerSpec) -> bool:
        return spec.rope_dim > 0 and spec.is_plain

    @abstractmethod
    def plan_context(self, rows: TreeRows) -> Any:
        """The plan goes to `attend_to_context`, in every layer of the pass."""

    @abstractmethod
    def attend_to_context(self, inputs: Inputs, rows: TreeRows, plan: Any) -> Tensor:
        """The context and the root fill the output. Their lse is returned as [heads, rows]."""

    def plan(self, rows: TreeRows) -> Any:
        return self.plan_context(rows) if _can_cascade(rows) else super().plan(rows)

    def run(self, inputs: Inputs, rows: TreeRows, plan: Any) -> None:
        if not _can_cascade(rows):
            super().run(inputs, rows, plan)
            return
        lse = self.attend_to_context(inputs, rows, plan)
        if self.kernel and _is_aligned(inputs, self.spec.dtype):
            self.launch(inputs, rows, lse)
        else:
            self.add_nodes(inputs, rows, lse)

    def launch(self, inputs: Inputs, rows: TreeRows, lse: Tensor) -> None:
        (query, cache, output, q_pe), spec = inputs, self.spec
        assert self.kernel and q_pe is not None and output.is_contiguous()
        assert query.stride(2) == cache.stride(3) == rows.block_table.stride(1) == 1
        assert query.shape[1:] == (spec.num_heads, spec.head_size)
        node_bits = max(0, rows.max_query_len - 2).bit_length()
        tensors = (output, lse, query, q_pe, cache, *batch_tensors(rows, self.trees))
        self.kernel.launch(
            len(rows.seq_lens) * cdiv(spec.num_heads, _HEADS) << node_bits,
            1,
            32 * (spec.head_size // _COLUMNS + 1),
            *(each.data_ptr() for each in tensors),
            *query.stride()[:2],
            *q_pe.stride()[:2],
            cache.stride(0),
            cache.stride(2),
            rows.block_table.stride(0),
            lse.stride(0),
            node_bits,
            spec.scale * math.log2(math.e),
        )


def _can_cascade(rows: TreeRows) -> bool:
    """The context's kernel takes every request, and counts a request's context from its rows."""
    return rows.first_node is None and not rows.is_on_device


def _is_aligned(inputs: Inputs, dtype: torch.dtype) -> bool:
    assert inputs.q_pe is not None
    tensors = (inputs.query, inputs.q_pe, inputs.cache)
    steps = [n for each in tensors for n in (each.storage_offset(), *each.stride()[:-1])]
    return inputs.query.dtype == inputs.cache.dtype == dtype and not any(n % _RUN for n in steps)
