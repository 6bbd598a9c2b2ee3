"""One n-gram table of earlier answers proposes tokens where a request repeats one of them.

It has the runs and hashes of lookup.py. Each entry also holds its owner's whole number, and is
found only by a request with that number. So no collision of hashes can cross between owners.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv, next_power_of_2
from .answers import CONTEXT, NOBODY, Answer
from .lookup import FIELD, ORDERS, entry_of, extend

_ENTRIES_A_TOKEN = 8  # four runs end at each token, in a table that is at most half full
_BLOCK = 128
_CONTEXT = tl.constexpr(CONTEXT)


@dataclass
class Memory:
    # [entries, 2]. The first word packs the token's serial number and a fingerprint of the hash,
    # and the second its owner and the token. In a collision the latest token wins.
    table: Tensor
    owners: Tensor  # [max_num_reqs]
    expired: Tensor  # [1]: tokens up to this serial number are forgotten
    capacity: int  # in tokens
    written: int = 0  # the latest serial number

    @classmethod
    def allocate(cls, max_num_reqs: int, capacity: int, device: torch.device) -> "Memory":
        sizes = ((next_power_of_2(_ENTRIES_A_TOKEN * capacity), 2), (max_num_reqs,), (1,))
        table, owners, expired = (torch.zeros(n, dtype=torch.int64, device=device) for n in sizes)
        return cls(table, owners.fill_(NOBODY), expired, capacity)


@triton.jit
def entry_for(
    hashes: tl.tensor, order: tl.tensor, owner: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tuple:
    """Owners who write the same text get different entries, and so do not evict each other's."""
    return entry_of(hashes ^ owner * 0x2545F4914F6CDD1D, order, ENTRIES)


@triton.jit
def recall(
    table_ptr: tl.tensor,
    owner: tl.tensor,
    expired: tl.tensor,
    hashes: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    """The memory gives the token that followed the run in one of this owner's answers, or -1."""
    index, fingerprint = entry_for(hashes, order, owner, ENTRIES)
    claim = tl.load(table_ptr + 2 * index, mask, 0)
    content = tl.load(table_ptr + 2 * index + 1, mask, 0)
    is_found = (claim >> 20 > expired) & (claim & FIELD == fingerprint) & (content >> 20 == owner)
    return tl.where(is_found, content & FIELD, -1).to(tl.int32)


@triton.jit(do_not_specialize=["rows"])
def _memorize_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,  # [rows, 3]: token, owner, and serial number or 0 for mere context
    rows: tl.tensor,
    CLAIMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    order = tl.arange(0, ORDERS)[None, :]
    serial = tl.load(rows_ptr + 3 * row + 2, row < rows, 0)
    token = tl.load(rows_ptr + 3 * row, serial > 0, 0)
    owner = tl.load(rows_ptr + 3 * row + 1, serial > 0, 0)
    hashes = tl.zeros([BLOCK, ORDERS], tl.int64)
    for step in tl.static_range(_CONTEXT):
        earlier = tl.load(rows_ptr + 3 * (row - _CONTEXT + step), serial > 0, 0)
        hashes = extend(hashes, earlier, order)
    index, fingerprint = entry_for(hashes, order, owner, ENTRIES)
    claim, is_new = serial << 20 | fingerprint, (serial > 0) & (order >= 0)
    if CLAIMS:
        tl.atomic_max(table_ptr + 2 * index, claim, is_new, sem="relaxed")
    else:
        has_won = is_new & (tl.load(table_ptr + 2 * index, is_new, 0) == claim)
        tl.store(table_ptr + 2 * index + 1, owner << 20 | token, has_won)


def memorize(memory: Memory, answers: Sequence[Answer]) -> None:
    """The answers are added in order, and the oldest tokens are forgotten to make room."""
    device = memory.table.device
    texts = [answer.tokens[-CONTEXT - memory.capacity :] for answer in answers]
    staged = torch.zeros(
        sum(map(len, texts)), 3, dtype=torch.int64, pin_memory=memory.table.is_cuda
    )
    free = staged.numpy()
    for answer, text in zip(answers, texts, strict=True):
        own, free = free[: len(text)], free[len(text) :]
        first, memory.written = memory.written + 1, memory.written + len(text) - CONTEXT
        own[:, 0], own[:, 1] = text, answer.owner
        own[CONTEXT:, 2] = np.arange(first, memory.written + 1)
    rows = staged.to(device, non_blocking=True)
    # First every token claims its entries, and then the winners alone fill them. So the table does
    # not depend on the order of the writes, and all ranks agree.
    for claims in (True, False):
        _memorize_kernel[(cdiv(len(rows), _BLOCK),)](
            memory.table, rows, len(rows), CLAIMS=claims, ENTRIES=len(memory.table), BLOCK=_BLOCK
        )
    memory.expired.fill_(max(0, memory.written - memory.capacity))


def warm_up(memory: Memory) -> None:
    """An answer that has no tokens compiles the kernels."""
    memorize(memory, [Answer(NOBODY, [-1] * CONTEXT)])
