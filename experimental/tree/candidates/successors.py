"""The successors' tables lie on the GPU, and are found by the lookup's hashes.

An entry is a row of words. Each packs a token and its cost, the negative log of its chance. The
last word is the entry's mark, which holds a fingerprint of the run.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..noise import Noise
from ..rounding import cdiv, next_power_of_2
from ..successors import table as stored
from ..trees import Trees
from .arrivals import Arrival
from .lookup import FIELD, ORDERS, entry_of, extend
from .shortlist import shortlist

_RUNS = tl.constexpr(len(stored.RUNS))
_SHARED, _OWN = tl.constexpr(stored.WIDTH + 1), tl.constexpr(8)  # words of an entry, and lanes
_NAT = tl.constexpr(64)  # units of cost, of which there are 11 bits
_IS_FILLED, _IS_ACCEPTED = tl.constexpr(1 << 20), tl.constexpr(1 << 21)  # in a mark
_SHARED_ENTRIES = 2 * stored.MAX_ROWS  # 128 MiB
_OWN_BYTES, _MOST_OWN_ENTRIES = 96 << 20, 4096  # for all requests; for one request and order
_BLOCK = 4096


@dataclass
class Successors:
    shared: Tensor  # [entries, _SHARED]
    own: Tensor  # [max_num_reqs, _RUNS, entries, _OWN]
    noise: Noise  # by slot, with the temperatures at which candidates are ranked
    no_slots: Tensor  # -1 for each row of a step, with which `shortlist` adds no noise
    owners: dict[int, int] = field(default_factory=dict)  # by slot, the latest arrival last

    @classmethod
    def allocate(cls, trees: Trees, noise: Noise) -> "Successors":
        max_num_reqs, zeros = len(trees.parents), trees.parents.new_zeros
        affordable = _OWN_BYTES // (4 * max_num_reqs * _RUNS.value * _OWN.value)
        entries = min(_MOST_OWN_ENTRIES, 1 << affordable.bit_length() - 1)
        own = zeros(max_num_reqs, _RUNS.value, entries, _OWN.value)
        no_slots = zeros(trees.parents.numel()) - 1
        return cls(zeros(_SHARED_ENTRIES, _SHARED.value), own, noise, no_slots)

    def add_request(self, arrival: Arrival) -> None:
        """A request starts from its owner's latest table. Only --memory lets an owner recur."""
        slot, owner = arrival.slot, arrival.owner
        earlier = next((s for s in reversed(self.owners) if self.owners[s] == owner), None)
        if earlier is None:
            self.own[slot].zero_()
        elif earlier != slot:
            self.own[slot].copy_(self.own[earlier])
        self.owners.pop(slot, None)
        self.owners[slot] = owner
        self.noise.seeds[slot].fill_(arrival.seed)

    def share(self, table: stored.Table) -> None:
        """The table replaces the shared one. Of the runs that collide, the most used one stays."""
        runs, tokens, logprobs = (torch.tensor(part, device=self.shared.device) for part in table)
        index, marks = runs.new_empty(len(runs), dtype=torch.int64), runs.new_empty(len(runs), 1)
        _address_kernel[(cdiv(len(runs), _BLOCK),)](
            index, marks, runs, len(runs), ENTRIES=len(self.shared), BLOCK=_BLOCK, num_warps=16
        )
        costs = (logprobs.float() * -_NAT.value).clamp(0, 2047).int()
        words = torch.cat([torch.where(tokens < 0, -1, costs << 20 | tokens), marks], 1)
        rows = torch.arange(len(runs), device=runs.device)
        first = index.new_full([len(self.shared)], len(runs)).scatter_reduce(0, index, rows, "amin")
        torch.index_select(torch.cat([words, 0 * words[:1]]), 0, first, out=self.shared)

    def teach(
        self,
        logits: Tensor,  # [rows, vocabulary]: the target's
        hashes: Tensor,  # [max_num_reqs, size, ORDERS]: of the runs that end at each node
        cu_num_logits: Tensor,  # [requests + 1]
        idx_mapping: Tensor,  # [requests]
        num_sampled: Tensor,  # [requests]
        trees: Trees,  # after `walk`
    ) -> None:
        """Each request's own table takes in the best tokens of all its verified rows."""
        best = shortlist(logits, _OWN.value, self.no_slots, self.no_slots, self.noise)
        _teach_kernel[(len(idx_mapping), _RUNS.value)](
            *(self.own, *best, hashes, cu_num_logits, idx_mapping, num_sampled),
            *(trees.tokens, trees.depths, trees.paths),
            ENTRIES=self.own.shape[2],
            SIZE=trees.size,
            PATH=trees.max_depth + 1,
            BLOCK=next_power_of_2(trees.size),
        )


@triton.jit(do_not_specialize=["rows"])
def _address_kernel(
    index_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    rows: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), rows - 1)
    LONGEST: tl.constexpr = 2 ** (_RUNS - 1)
    order = tl.zeros([BLOCK], tl.int32)
    for shorter in tl.static_range(_RUNS - 1):
        order += (tl.load(runs_ptr + (row + 1) * LONGEST - 2**shorter - 1) >= 0).to(tl.int32)
    hashes = tl.zeros([BLOCK], tl.int64)
    for place in tl.static_range(LONGEST):
        hashes = extend(hashes, tl.load(runs_ptr + row * LONGEST + place), order)
    index, fingerprint = entry_of(hashes, order, ENTRIES)
    tl.store(index_ptr + row, index)
    tl.store(marks_ptr + row, fingerprint | _IS_FILLED)


@triton.jit(do_not_specialize_on_alignment=["cu_num_logits_ptr", "idx_mapping_ptr"])
def _teach_kernel(
    own_ptr: tl.tensor,
    best_tokens_ptr: tl.tensor,
    best_scores_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    num_sampled_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    ENTRIES: tl.constexpr,
    SIZE: tl.constexpr,
    PATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of the answer itself is worth most, so no rejected node's row replaces it."""
    request, order, node = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    slot, start = tl.load(idx_mapping_ptr + request), tl.load(cu_num_logits_ptr + request)
    rows = tl.load(cu_num_logits_ptr + request + 1) - start
    has_row = (node < rows) & (rows > 1)  # a request with no nodes has no hashes either
    is_live = tl.load(tokens_ptr + slot * SIZE + node, has_row, -1) >= 0
    depth = tl.load(depths_ptr + slot * SIZE + node, is_live, PATH)
    is_reached = depth < tl.load(num_sampled_ptr + request)
    is_accepted = tl.load(paths_ptr + slot * PATH + depth, is_reached, -1) == node

    hashes = tl.load(hashes_ptr + (slot * SIZE + node) * ORDERS + order, is_live, 0)
    index, fingerprint = entry_of(hashes, order, ENTRIES)
    index = index.to(tl.int32)
    rank = tl.where(is_live, tl.where(is_accepted, BLOCK + 1 + node, BLOCK - node), 0)
    rival = tl.max(tl.where(index[:, None] == index[None, :], rank[None, :], 0), 1)
    own_ptr += ((slot * _RUNS + order) * ENTRIES + index) * _OWN
    is_free = tl.load(own_ptr + _OWN - 1) & _IS_ACCEPTED == 0
    writes = (is_live & (rank == rival) & (is_accepted | is_free))[:, None]

    column = tl.arange(0, _OWN)[None, :]
    at = (start + node)[:, None] * _OWN + column
    cost = tl.clamp(tl.load(best_scores_ptr + at, writes, 0.0) * -_NAT, 0, 2047).to(tl.int32)
    words = cost << 20 | tl.load(best_tokens_ptr + at, writes, 0).to(tl.int32)
    mark = fingerprint.to(tl.int32) | _IS_FILLED | tl.where(is_accepted, _IS_ACCEPTED, 0)
    tl.debug_barrier()
    tl.store(own_ptr[:, None] + column, tl.where(column < _OWN - 1, words, mark[:, None]), writes)


@triton.jit
def successors_of(
    tables: tl.tuple,  # pointers to the shared table and to those of the requests
    slot: tl.tensor,  # [nodes, 1]
    hashes: tl.tensor,  # [nodes, lanes], with order o in lane FIRST_HASH + o
    mask: tl.tensor,  # [nodes, 1]
    FIRST_HASH: tl.constexpr,
    ENTRIES: tl.constexpr,
    OWN_ENTRIES: tl.constexpr,
) -> tl.tuple:
    """Each table's longest known run gives tokens, which differ, and their chances, by lane.

    An empty lane has the token -1. The lanes from `_SHARED + _OWN - 1` on are all empty.
    """
    lane = tl.arange(0, hashes.shape[1])[None, :]
    zeros = tl.zeros(hashes.shape, tl.int32)
    is_shared, is_own = lane < _SHARED, (lane >= _SHARED) & (lane < _SHARED + _OWN)
    mark_lane = zeros + tl.where(is_shared, _SHARED - 1, _SHARED + _OWN - 1)
    words, level = zeros - 1, zeros - 1
    for order in tl.static_range(_RUNS):
        index, fingerprint = entry_of(
            tl.gather(hashes, zeros + FIRST_HASH + order, 1), order, ENTRIES
        )
        own_index = (slot * _RUNS + order) * OWN_ENTRIES + (index & (OWN_ENTRIES - 1))
        found = tl.load(tables[0] + index * _SHARED + lane, mask & is_shared, 0)
        found |= tl.load(tables[1] + own_index * _OWN + lane - _SHARED, mask & is_own, 0)
        is_known = tl.gather(found, mark_lane, 1) & (_IS_ACCEPTED - 1) == fingerprint | _IS_FILLED
        words, level = tl.where(is_known, found, words), tl.where(is_known, order, level)

    token = tl.where((lane < mark_lane) & (words >= 0), words & FIELD, -1)
    # The table that knows the longer run counts for more.
    other = tl.gather(level, zeros + tl.where(is_shared, _SHARED, 0), 1)
    share = tl.where(other < 0, 1.0, tl.sigmoid((level - other).to(tl.float32)))
    chance = tl.where(token >= 0, share * tl.exp((words >> 20) * (-1.0 / _NAT)), 0.0)

    column = tl.arange(0, _OWN)[None, :] + tl.zeros_like(slot).to(tl.int32)
    own_token, own_chance = (
        tl.gather(token, _SHARED + column, 1),
        tl.gather(chance, _SHARED + column, 1),
    )
    is_same = (token[:, :, None] == own_token[:, None, :]) & is_shared[:, :, None]
    chance += tl.sum(tl.where(is_same, own_chance[:, None, :], 0.0), 2)
    is_merged = tl.gather(tl.max(is_same.to(tl.int32), 1), zeros + lane % _OWN, 1) != 0
    token = tl.where(is_own & is_merged, -1, token)
    return token, tl.where(token >= 0, chance, 0.0)
