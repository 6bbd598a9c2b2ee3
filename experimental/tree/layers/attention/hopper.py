"""Launches hopper.cu, the tree attention kernel that is faster for large trees on Hopper GPUs."""

import functools
import math
from ctypes import c_float, c_int, c_longlong, c_void_p
from pathlib import Path

import torch
import triton
from torch import Tensor

from graft.engine.compiler import Kernel, compile_cubin

from ...trees import Trees
from .splits import Partials, merge, processors_of, splits_to_fill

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


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


def is_half(query: Tensor, cache: Tensor) -> bool:
    return query.dtype == cache.dtype and query.dtype in (torch.bfloat16, torch.float16)


def batch_tensors(
    block_table: Tensor, row_starts: Tensor, lengths: Tensor, trees: Trees
) -> tuple[Tensor, ...]:
    """In the order that hopper.cu and nodes.cu take them."""
    assert block_table.dtype == row_starts.dtype == lengths.dtype == torch.int32
    return block_table, row_starts, lengths, trees.slots, trees.ancestors


@functools.cache
def _load(device: torch.device, dtype: torch.dtype, *sizes: int) -> Kernel | None:
    if not is_hopper(device):
        return None
    kernel = Kernel(build(dtype, *sizes), "tree_attention", _PARAMETERS)
    kernel.reserve_shared(_SHARED_BYTES, device)
    return kernel


def kernel_for(query: Tensor, cache: Tensor, trees: Trees, packed: int) -> Kernel | None:
    """The CUDA kernel for these inputs, or None if it cannot run them or Triton's is faster."""
    (_, heads, head_size), (_, kv_heads, page, _) = query.shape, cache.shape
    if not is_half(query, cache) or head_size != _HEAD or page % _PAGE_STEP:
        return None
    # Loaded for small trees too, so that no later step waits for the compiler.
    sizes = (kv_heads, heads // kv_heads, page, *trees.ancestors.shape[1:])
    kernel = _load(query.device, query.dtype, *sizes)
    # With one tile of queries or less, memory bandwidth is the limit, and this kernel gains
    # nothing.
    return kernel if packed > _TILE else None


def splits_for(device: torch.device, packed: int, heads: int) -> int:
    """That fill the GPU. `heads` counts the KV heads of all requests."""
    return splits_to_fill(processors_of(device), triton.cdiv(packed, _TILE) * heads)


def launch(
    kernel: Kernel,
    query: Tensor,
    cache: Tensor,
    output: Tensor,
    block_table: Tensor,
    row_starts: Tensor,
    lengths: Tensor,
    trees: Trees,
    scale: float,
    packed: int,  # the most queries that a request has for one KV head
    splits: int | None,
) -> None:
    """The tensors are those of `tree_attention`."""
    assert output.dtype == query.dtype
    tiles = triton.cdiv(packed, _TILE)
    blocks = tiles * cache.shape[1] * len(lengths)
    splits = splits or splits_for(query.device, packed, cache.shape[1] * len(lengths))
    partials = Partials.allocate(query, splits)
    batch = batch_tensors(block_table, row_starts, lengths, trees)
    kernel.launch(
        blocks * splits,
        1,
        _THREADS,
        *(each.data_ptr() for each in (output, *partials, query, cache, *batch)),
        *query.stride()[:2],
        *cache.stride()[:3],
        block_table.stride(0),
        tiles,
        splits,
        scale * math.log2(math.e),
    )
    merge(partials, output, splits)
