"""select.cu runs on GPUs with thread block clusters: Hopper and later."""

import functools
from ctypes import c_int, c_longlong, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from graft.engine.compiler import Kernel, compile_cubin

_SOURCE = Path(__file__).with_name("select.cu")
_PARAMETERS = (c_void_p, c_longlong, *[c_void_p] * 3, c_longlong, c_longlong, c_int, c_int)
_MAX_CLUSTER = 8
_SOLO_LENGTH = 12288  # up to here, one block is faster than a cluster
_NARROW, _WIDE = 512, 1024  # threads


def build(
    dtype: torch.dtype, id_dtype: torch.dtype, threads: int, capability: tuple[int, int]
) -> bytes:
    macros = {
        "THREADS": threads,
        "MAX_CLUSTER": _MAX_CLUSTER,
        "SOLO_LENGTH": _SOLO_LENGTH,
        "IS_BFLOAT16": int(dtype == torch.bfloat16),
        "Id": "int" if id_dtype == torch.int32 else "long long",
    }
    return compile_cubin(_SOURCE, macros, capability)


@functools.cache
def _kernels(
    dtype: torch.dtype, id_dtype: torch.dtype, capability: tuple[int, int]
) -> dict[int, Kernel]:
    """Both block sizes compile at once, so that no later shape has to wait for the compiler."""
    return {
        threads: Kernel(
            build(dtype, id_dtype, threads, capability), "stable_topk", _PARAMETERS, overlaps=True
        )
        for threads in (_NARROW, _WIDE)
    }


def _blocks_and_threads(rows: int, columns: int, num_sms: int) -> tuple[int, int]:
    # With many rows, two narrow blocks share a processor, and one reads while the other selects.
    if rows > num_sms:
        return 1, _NARROW
    if columns <= _SOLO_LENGTH:
        return 1, _WIDE
    blocks = _MAX_CLUSTER
    # A cluster must fit within one group of SMs, so large ones cannot use them all.
    while blocks * rows > (num_sms if blocks <= 2 else num_sms * 3 // 4):
        blocks //= 2
    return blocks, _WIDE


def select(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    rows, columns = scores.shape
    gpu = torch.cuda.get_device_properties(scores.device)
    blocks, threads = _blocks_and_threads(rows, columns, gpu.multi_processor_count)
    _kernels(scores.dtype, out.dtype, (gpu.major, gpu.minor))[threads].launch(
        rows,
        blocks,
        threads,
        scores.data_ptr(),
        scores.stride(0),
        0 if starts is None else starts.data_ptr(),
        ends.data_ptr(),
        out.data_ptr(),
        *out.stride(),
        columns,
        out.shape[1],
    )
