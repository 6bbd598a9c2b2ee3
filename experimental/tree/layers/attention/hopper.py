"""On Hopper GPUs, hopper.cu is faster than the Triton kernel for large trees."""

import functools
import math
from ctypes import c_float, c_int, c_longlong, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from graft.engine.compiler import Kernel, compile_cubin

from ...rounding import cdiv
from ...trees import Trees
from ..rows import TreeRows
from .backend import Inputs, LayerSpec
from .plan import WorkList
from .portable import TritonBackend
from .splits import Partials, merge, splits_to_fill

_SOURCE = Path(__file__).with_name("hopper.cu")
_PARAMETERS = (*[c_void_p] * 10, *[c_longlong] * 4, *[c_int] * 4, c_float)
HOPPER = (9, 0)
_HEAD, _TILE, _THREADS, _PAGE_STEP = 128, 128, 384, 16
_RING = 7  # tiles, each with two barriers: all the shared memory that a block can have
_SHARED_BYTES = _RING * (_TILE * _HEAD * 2 + 16)


def build(dtype: torch.dtype, kv_heads: int, group: int, page: int, size: int, words: int) -> bytes:
    macros = {
        "IS_BFLOAT16": int(dtype == torch.bfloat16),
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "PAGE": page,
        "SIZE": size,
        "WORDS": words,
        "RING": _RING,
    }
    return compile_cubin(_SOURCE, macros, HOPPER, "a")


def is_half_on_hopper(spec: LayerSpec) -> bool:
    is_hopper = (
        spec.device.type == "cuda" and torch.cuda.get_device_capability(spec.device) == HOPPER
    )
    return is_hopper and spec.dtype in (torch.bfloat16, torch.float16)


def batch_tensors(rows: TreeRows, trees: Trees) -> tuple[Tensor, ...]:
    """hopper.cu and nodes.cu take the tensors in this order."""
    places = (rows.block_table, rows.query_start_loc, rows.seq_lens)
    assert all(each.dtype == torch.int32 for each in places)
    return *places, trees.idx_mapping, trees.ancestors


@functools.cache
def _load(device: torch.device, dtype: torch.dtype, *sizes: int) -> Kernel:
    kernel = Kernel(build(dtype, *sizes), "tree_attention", _PARAMETERS)
    kernel.reserve_shared(_SHARED_BYTES, device)
    return kernel


class HopperBackend(TritonBackend):
    def __init__(self, spec: LayerSpec, trees: Trees, num_splits: int | None = None) -> None:
        super().__init__(spec, trees, num_splits)
        sizes = (spec.num_kv_heads, spec.group, spec.block_size, *trees.ancestors.shape[1:])
        self.kernel = _load(spec.device, spec.dtype, *sizes)

    @staticmethod
    def supports(spec: LayerSpec) -> bool:
        fits = spec.head_size == spec.value_size == _HEAD and spec.block_size % _PAGE_STEP == 0
        fits &= not spec.rope_dim
        return fits and spec.is_plain and is_half_on_hopper(spec)

    def run(self, inputs: Inputs, rows: TreeRows, plan: WorkList | None) -> None:
        # With one tile of queries or less, memory bandwidth is the limit, and hopper.cu gains
        # nothing.
        is_large = rows.mean_query_len * self.spec.group > _TILE
        is_own_dtype = inputs.query.dtype == inputs.cache.dtype == self.spec.dtype
        if is_large and is_own_dtype and rows.first_node is None and not plan:
            self.launch(inputs, rows)
        else:
            super().run(inputs, rows, plan)

    def launch(self, inputs: Inputs, rows: TreeRows) -> None:
        (query, cache, output, _), spec = inputs, self.spec
        assert query.stride(2) == cache.stride(3) == rows.block_table.stride(1) == 1
        assert output.is_contiguous() and output.dtype == query.dtype
        assert query.shape[1:] == (spec.num_heads, spec.head_size)
        tiles = cdiv(rows.max_query_len * spec.group, _TILE)
        splits = self.num_splits or splits_to_fill(self.num_sms, self.busy_programs(rows, _TILE))
        partials = Partials.allocate(query, splits)
        tensors = (output, *partials, query, cache, *batch_tensors(rows, self.trees))
        self.kernel.launch(
            tiles * spec.num_kv_heads * len(rows.seq_lens) * splits,
            1,
            _THREADS,
            *(each.data_ptr() for each in tensors),
            *query.stride()[:2],
            *cache.stride()[:3],
            rows.block_table.stride(0),
            tiles,
            splits,
            spec.scale * math.log2(math.e),
        )
        merge(partials, output, splits)
