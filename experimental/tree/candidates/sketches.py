"""Sketches record what a grammar allowed after each run of tokens, so trees avoid the rest.

A tree is built before its masks are. But a grammar is in much the same state whenever the same few
tokens have just come, so an earlier node's mask is a good guess. It is kept as a sketch, in which
tokens share a bit if they differ by a multiple of its length.

The runs come from answers, so only their owner finds a sketch. Without --memory, each request is an
owner of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rounding import cdiv
from ..trees import Trees
from .lookup import FIELD, ORDERS
from .memory import entry_for

WORDS = tl.constexpr(128)  # of a sketch
KEPT = tl.constexpr(1 << 15)  # sketches
_ENTRIES = tl.constexpr(1 << 18)


@dataclass
class Sketches:
    # Each entry packs a sketch's serial number and a fingerprint of the hash. The latest one wins.
    table: Tensor
    bits: Tensor  # [KEPT, WORDS], by serial number
    owners: Tensor  # [KEPT]
    latest: Tensor  # [1]: `written`, for the builder's CUDA graphs
    written: int = 0  # the latest serial number

    @classmethod
    def allocate(cls, device: torch.device) -> "Sketches":
        table = torch.zeros(_ENTRIES.value, dtype=torch.int64, device=device)
        bits = table.new_zeros(KEPT.value, WORDS.value, dtype=torch.int32)
        return cls(table, bits, table.new_zeros(KEPT.value), table.new_zeros(1))


class GrammarSketches(NamedTuple):
    """The builder needs these in a step that has grammars."""

    sketches: Sketches
    grammars: Tensor  # [requests]: a number for each one's grammar, or 0 for none
    owners: Tensor  # [max_num_reqs]


@triton.jit
def _entry_for(
    hashes: tl.tensor, order: tl.tensor, owner: tl.tensor, grammar: tl.tensor
) -> tl.tuple:
    return entry_for(hashes, order, owner + (grammar << 31), _ENTRIES)


@triton.jit
def was_forbidden(
    sketches: tl.tuple,  # the table, the bits and their owners
    written: tl.tensor,
    owner: tl.tensor,  # [requests, 1]
    grammar: tl.tensor,  # likewise
    hashes: tl.tensor,  # [requests, lanes]
    order: tl.tensor,
    mask: tl.tensor,  # the lanes that hold a hash
    token: tl.tensor,  # [requests, lanes]; -1 for none
) -> tl.tensor:
    """The longest run that has a sketch decides."""
    index, fingerprint = _entry_for(hashes, order, owner, grammar)
    entry = tl.load(sketches[0] + index, mask & (grammar != 0), 0)
    serial = entry >> 20
    is_found = (serial > 0) & (serial > written - KEPT) & (entry & FIELD == fingerprint)
    best = tl.max(tl.where(is_found, order * KEPT + (serial % KEPT).to(tl.int32), -1), 1)[:, None]
    place, is_judged = tl.maximum(best, 0) % KEPT, (best >= 0) & (token >= 0)
    bit = tl.maximum(token, 0) % (32 * WORDS)
    word = tl.load(sketches[1] + place * WORDS + bit // 32, is_judged, -1)
    return ((word >> (bit % 32)) & 1 == 0) & (tl.load(sketches[2] + place) == owner)


@triton.jit(
    do_not_specialize=["width", "written", "latest"],
    do_not_specialize_on_alignment=["cu_num_logits_ptr", "idx_mapping_ptr"],
)
def _sketch_kernel(
    sketches: tl.tuple,
    written: tl.int64,
    latest: tl.int64,
    grammars_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    of_node_ptr: tl.tensor,
    width: tl.tensor,
    requests_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    SIZE: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    request, node = tl.load(requests_ptr + tl.program_id(0)), tl.program_id(1)
    tl.store(sketches[3], latest, (tl.program_id(0) == 0) & (node == 0))
    mask = tl.load(of_node_ptr + tl.program_id(0) * width + node).to(tl.int64)
    rows = tl.load(cu_num_logits_ptr + request + 1) - tl.load(cu_num_logits_ptr + request)
    if (mask < 0) | (mask >= KEPT) | (node >= rows) | (rows == 1):
        return
    slot = tl.load(idx_mapping_ptr + request)
    if tl.load(tokens_ptr + slot * SIZE + 1) < 0:  # padding, so the hashes are another request's
        return
    owner, serial = tl.load(owners_ptr + slot), written + 1 + mask
    word, bits = tl.arange(0, WORDS), tl.zeros([WORDS], tl.int32)
    for part in range(PARTS):
        at = part * WORDS + word
        bits |= tl.load(masks_ptr + mask * MASK_WORDS + at, at < MASK_WORDS, 0)
    tl.store(sketches[1] + serial % KEPT * WORDS + word, bits)
    tl.store(sketches[2] + serial % KEPT, owner)
    order = tl.arange(0, ORDERS)
    hashes = tl.load(hashes_ptr + (slot * SIZE + node) * ORDERS + order)
    index, fingerprint = _entry_for(hashes, order, owner, tl.load(grammars_ptr + request))
    tl.atomic_max(sketches[0] + index, serial << 20 | fingerprint, sem="relaxed")


def sketch(
    grammar_sketches: GrammarSketches,
    hashes: Tensor,  # [max_num_reqs, size, ORDERS]: of the runs that end at each node
    masks: Tensor,  # this and the rest as in `DeviceMasks`
    of_node: Tensor,
    requests: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    trees: Trees,
) -> None:
    """The masks of the nodes that this step verifies replace the oldest sketches."""
    assert masks.is_contiguous() and of_node.is_contiguous()
    kept, words = grammar_sketches.sketches, masks.shape[1]
    written, kept.written = kept.written, kept.written + min(len(masks), KEPT.value)
    _sketch_kernel[of_node.shape](
        (kept.table, kept.bits, kept.owners, kept.latest),
        written,
        kept.written,
        grammar_sketches.grammars,
        grammar_sketches.owners,
        masks,
        of_node,
        of_node.shape[1],
        requests,
        cu_num_logits,
        idx_mapping,
        trees.tokens,
        hashes,
        SIZE=trees.size,
        MASK_WORDS=words,
        PARTS=cdiv(words, WORDS.value),
    )
