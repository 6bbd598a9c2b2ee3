"""Text that a grammar will force enters the request's n-gram table, as if it had just come.

Several keys follow the same punctuation, and the first one that is still to come wins.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .lookup import ORDERS, Lookup, entry_of, extend

HINT_TOKENS = 32
_RECENT = 32  # tokens: the most that a step gains


class Hints(NamedTuple):
    """Hints are read before the step, so they may start with what it has since generated."""

    requests: Tensor  # [hinted requests]: each one's index in the batch
    tokens: Tensor  # [hinted requests, HINT_TOKENS]; -1 between two stretches, and after the last


@triton.jit(do_not_specialize_on_alignment=["idx_mapping_ptr"])
def _hint_kernel(
    table_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    hints_ptr: tl.tensor,
    text_ptr: tl.tensor,
    text_stride: tl.tensor,
    text_lengths_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    num_sampled_ptr: tl.tensor,
    ENTRIES: tl.constexpr,
    TOKENS: tl.constexpr,
    RECENT: tl.constexpr,
) -> None:
    request = tl.load(requests_ptr + tl.program_id(0))
    slot = tl.load(idx_mapping_ptr + request).to(tl.int64)
    end, gained = tl.load(text_lengths_ptr + slot), tl.load(num_sampled_ptr + request)
    place = tl.arange(0, TOKENS)
    hints_ptr += tl.program_id(0) * TOKENS + place
    token, before = tl.load(hints_ptr), tl.load(hints_ptr - 1, place > 0, -1)

    back = tl.arange(0, RECENT)
    new_ptr, is_new = text_ptr + slot * text_stride + end - 1 - back, back < gained
    has_come = tl.load(new_ptr, is_new, -2)[None, :] == token[:, None]
    has_come &= tl.load(new_ptr - 1, is_new, -2)[None, :] == before[:, None]
    is_ahead = (token >= 0) & (gained > 0) & (tl.max(has_come.to(tl.int32), 1) == 0)

    for each in range(ORDERS):
        order = tl.zeros([TOKENS], tl.int32) + each
        hashes, is_whole = tl.zeros([TOKENS], tl.int64), is_ahead
        for step in range(1 << each):
            distance = (1 << each) - step
            earlier = tl.load(hints_ptr - distance, place >= distance, -1)
            hashes, is_whole = extend(hashes, earlier, order), is_whole & (earlier >= 0)
        index, fingerprint = entry_of(hashes, order, ENTRIES)
        is_rival = is_whole[None, :] & (index[None, :] == index[:, None])
        is_first = tl.min(tl.where(is_rival, place[None, :], TOKENS), 1) == place
        entry = (end - 1).to(tl.int64) << 40 | fingerprint << 20 | token
        tl.store(table_ptr + slot * ENTRIES + index, entry, is_whole & is_first)
        tl.debug_barrier()  # two orders may share an entry, and every rank must keep the same


def add_hints(
    lookup: Lookup,  # after `remember`
    hints: Hints,
    text: Tensor,  # [max_num_reqs, max_model_len]
    text_lengths: Tensor,  # [max_num_reqs], with this step's tokens
    idx_mapping: Tensor,  # [requests]
    num_sampled: Tensor,  # [requests]
) -> None:
    _hint_kernel[(len(hints.requests),)](
        lookup.table,
        *hints,
        text,
        text.stride(0),
        text_lengths,
        idx_mapping,
        num_sampled,
        ENTRIES=lookup.table.shape[1],
        TOKENS=HINT_TOKENS,
        RECENT=_RECENT,
        num_warps=1,
    )
