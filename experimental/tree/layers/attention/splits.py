"""Split-KV attention divides the keys among programs to fill the GPU. Their results merge here."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...rounding import cdiv, next_power_of_2

MAX_SPLITS = 16


class Partials(NamedTuple):
    """Each split leaves its result here for the merge. A single split writes the output itself."""

    results: Tensor  # [rows * heads * splits, head size]
    lse_parts: Tensor  # [rows * heads * splits], in base 2; -inf for a split with no keys

    @classmethod
    def allocate(cls, like: Tensor, splits: int) -> "Partials":
        """`like` has the shape of the trees' rows of the output."""
        rows, heads, _ = like.shape
        return cls.of_size(like, rows * heads * splits if splits > 1 else 1)

    @classmethod
    def of_size(cls, like: Tensor, parts: int) -> "Partials":
        sizes = ((parts, like.shape[2]), (parts,))
        return cls(*(like.new_empty(size, dtype=torch.float32) for size in sizes))


@functools.cache
def num_sms_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def pad_head(head_size: int) -> int:
    return max(16, next_power_of_2(head_size))


def splits_to_fill(places: int, programs: int) -> int:
    return max(1, min(MAX_SPLITS, places // programs))


@triton.jit(do_not_specialize=["entries", "splits"])
def _merge_kernel(
    output_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lse_parts_ptr: tl.tensor,
    entries: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    merges_ptr: tl.tensor = None,  # a plan's, with `entries` for one row
    num_merges_ptr: tl.tensor = None,
) -> None:
    entry = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    if merges_ptr is None:
        exists, first, parts = entry < entries, entry * splits, splits
    else:
        listed = entries * tl.load(num_merges_ptr)
        if tl.program_id(0) * BLOCK >= listed:
            return
        exists, own = entry < listed, merges_ptr + 3 * (entry // entries)
        entry, parts = (
            tl.load(own, exists, 0) * entries + entry % entries,
            tl.load(own + 1, exists, 0),
        )
        first = entry * parts + tl.load(own + 2, exists, 0)
    split = tl.arange(0, MAX_SPLITS)[None, :]
    column = tl.arange(0, PADDED_HEAD)
    part, mask = first + split, exists & (split < parts)
    lse_parts = tl.load(lse_parts_ptr + part, mask, float("-inf"))
    partial_mask = (mask & (lse_parts > float("-inf")))[:, :, None] & (column < HEAD)[None, None, :]
    partial = tl.load(partial_ptr + part[:, :, None] * HEAD + column, partial_mask, 0.0)
    weights = tl.exp2(lse_parts - tl.max(lse_parts, 1)[:, None])
    result = tl.sum(partial * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(output_ptr + entry * HEAD + column, result, exists & (column < HEAD))


@functools.cache
def _compile_merges(dtype: torch.dtype, head_size: int, padded_head: int, block: int) -> None:
    """The merge compiles for every number of splits at once, so that no request waits for it."""
    for power in range(1, MAX_SPLITS.bit_length()):
        constants = (head_size, padded_head, 2**power, block)
        _merge_kernel.warmup(dtype, torch.float32, torch.float32, 2, 2, *constants, grid=(1,))


def merge(partials: Partials, output: Tensor, splits: int) -> None:
    if splits == 1:
        return
    entries, head_size = len(partials.results) // splits, output.shape[2]
    block, padded_head = 4 if output.is_cuda else 256, pad_head(head_size)
    if output.is_cuda:
        _compile_merges(output.dtype, head_size, padded_head, block)
    constants = (head_size, padded_head, next_power_of_2(splits), block)
    _merge_kernel[(cdiv(entries, block),)](output, *partials, entries, splits, *constants)


def merge_planned(partials: Partials, output: Tensor, merges: Tensor, num_merges: Tensor) -> None:
    """The last two are a `WorkList`'s."""
    (heads, head_size), block = output.shape[1:], 4 if output.is_cuda else 256
    constants = (head_size, pad_head(head_size), MAX_SPLITS, block)
    _merge_kernel[(cdiv(len(merges) * heads, block),)](
        output, *partials, heads, 0, *constants, merges, num_merges
    )
