"""N-gram tables of each request's own text propose tokens where the text repeats.

A table holds the token that last followed each run of 1, 2, 4 and 8 tokens. Runs are found by a
rolling hash, from which the oldest token is shifted out. So a child's hashes can be computed from
its parent's and its own token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rounding import next_power_of_2

ORDERS = tl.constexpr(4)  # order o is the run of 2**o tokens
MAX_VOCABULARY = 2**20
FIELD = tl.constexpr(MAX_VOCABULARY - 1)


class Lookup(NamedTuple):
    # [max_num_reqs, entries], each packing a position, a fingerprint of the hash, and a token. In a
    # collision the latest position wins, whatever the order of the writes, so all ranks agree.
    table: Tensor
    lengths: Tensor  # [max_num_reqs]: tokens taken in
    hashes: Tensor  # [max_num_reqs, ORDERS]: of the runs that end the text

    @classmethod
    def allocate(cls, max_num_reqs: int, entries: int, device: torch.device) -> "Lookup":
        assert entries == next_power_of_2(entries)
        sizes = ((max_num_reqs, entries), (max_num_reqs,), (max_num_reqs, ORDERS.value))
        return cls(*(torch.zeros(size, dtype=torch.int64, device=device) for size in sizes))

    def forget(self, slot: int) -> None:
        self.table[slot].zero_()
        self.lengths[slot].zero_()


@triton.jit
def _scramble(value: tl.tensor) -> tl.tensor:
    value *= 0x2545F4914F6CDD1D
    value = (value ^ (value >> 29)) * 0x5851F42D4C957F2D
    return value ^ (value >> 32)


@triton.jit
def extend(hashes: tl.tensor, token: tl.tensor, order: tl.tensor) -> tl.tensor:
    half = (32 >> order).to(tl.int64)  # one shift by all 64 bits would be undefined
    return (hashes << half << half) ^ _scramble(token.to(tl.int64) + 2)


@triton.jit
def entry_of(hashes: tl.tensor, order: tl.tensor, ENTRIES: tl.constexpr) -> tl.tuple:
    key = _scramble(hashes + order)
    return key & (ENTRIES - 1), (key >> 40) & FIELD


@triton.jit
def look_up(
    table_ptr: tl.tensor,
    hashes: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    """A lookup finds the token that last followed the run, or -1."""
    index, fingerprint = entry_of(hashes, order, ENTRIES)
    entry = tl.load(table_ptr + index, mask, 0)
    is_found = (entry != 0) & ((entry >> 20) & FIELD == fingerprint)
    return tl.where(is_found, entry & FIELD, -1).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _remember_kernel(
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    text_ptr: tl.tensor,
    text_stride: tl.tensor,
    text_lengths_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    num_sampled_ptr: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(num_sampled_ptr + tl.program_id(0)) == 0:
        return
    slot = tl.load(idx_mapping_ptr + tl.program_id(0)).to(tl.int64)
    end = tl.load(text_lengths_ptr + slot)
    RUN: tl.constexpr = 2 ** (ORDERS - 1)
    order = tl.arange(0, ORDERS)[None, :]
    back = RUN - tl.arange(0, RUN)[None, None, :]
    shift = ((back - 1) * (64 >> order)[:, :, None]).to(tl.int64)
    text_ptr += slot * text_stride
    for first in range(tl.load(lengths_ptr + slot).to(tl.int32), end + 1, BLOCK):
        position = (first + tl.arange(0, BLOCK))[:, None]
        before = position[:, :, None] - back
        run = tl.load(text_ptr + before, (before >= 0) & (before < end), -1)
        token = tl.load(text_ptr + position, position < end, 0)
        parts = _scramble(run.to(tl.int64) + 2) << tl.minimum(shift, 63)
        hashes = tl.xor_sum(tl.where(shift < 64, parts, 0), 2)
        index, fingerprint = entry_of(hashes, order, ENTRIES)
        entry = position.to(tl.int64) << 40 | fingerprint << 20 | token
        is_known = (position < end) & (order >= 0)
        tl.atomic_max(table_ptr + slot * ENTRIES + index, entry, is_known, sem="relaxed")
        tl.store(hashes_ptr + slot * ORDERS + order + 0 * position, hashes, position == end)
    tl.debug_barrier()
    tl.store(lengths_ptr + slot, end)


def remember(
    lookup: Lookup,
    text: Tensor,  # [max_num_reqs, max_model_len]
    text_lengths: Tensor,  # [max_num_reqs]
    idx_mapping: Tensor,  # [requests]
    num_sampled: Tensor,  # [requests]; a request with none is still in its prefill, and waits
) -> None:
    """The tables take in the tokens that are new since the last call."""
    _remember_kernel[(len(idx_mapping),)](
        *lookup,
        text,
        text.stride(0),
        text_lengths,
        idx_mapping,
        num_sampled,
        ENTRIES=lookup.table.shape[1],
        BLOCK=256,
        num_warps=8,
    )
