"""Launches nodes.cu, which adds the nodes to a latent cache's context with little delay."""

import functools
import math
from ctypes import c_float, c_int, c_longlong, c_void_p
from pathlib import Path

import torch
import triton
from torch import Tensor

from graft.engine.compiler import Kernel, compile_cubin

from ...trees import Trees
from .hopper import HOPPER, batch_tensors, is_half, is_hopper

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


def can_run(query: Tensor, tail: Tensor, cache: Tensor) -> bool:
    steps = [
        n for each in (query, tail, cache) for n in (each.storage_offset(), *each.stride()[:-1])
    ]
    is_aligned = not any(step % _RUN for step in steps)
    is_whole = query.shape[2] % _COLUMNS == 0 and tail.shape[2] == _COLUMNS
    return is_half(query, cache) and is_aligned and is_whole and is_hopper(query.device)


def launch(
    query: Tensor,
    cache: Tensor,
    output: Tensor,
    block_table: Tensor,
    row_starts: Tensor,
    lengths: Tensor,
    trees: Trees,
    scale: float,
    tail: Tensor,
    prior: Tensor,
    max_rows: int,
) -> None:
    """The tensors are those of `tree_attention`."""
    (_, heads, latent), node_bits = query.shape, max(0, max_rows - 2).bit_length()
    sizes = (heads, latent, cache.shape[2], *trees.ancestors.shape[1:])
    batch = batch_tensors(block_table, row_starts, lengths, trees)
    _load(query.dtype, *sizes).launch(
        len(lengths) * triton.cdiv(heads, _HEADS) << node_bits,
        1,
        32 * (latent // _COLUMNS + 1),
        *(each.data_ptr() for each in (output, prior, query, tail, cache, *batch)),
        *query.stride()[:2],
        *tail.stride()[:2],
        cache.stride(0),
        cache.stride(2),
        block_table.stride(0),
        prior.stride(0),
        node_bits,
        scale * math.log2(math.e),
    )
