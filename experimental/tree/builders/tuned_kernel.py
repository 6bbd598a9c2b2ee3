"""One kernel builds a best-first tree from the drafter's candidates and the request's text.

With --memory, earlier answers give candidates too, and with --successors the target's own likeliest
tokens stand in where the drafter has none. Earlier masks rule some out. Code that a step does not
need is not compiled.

It ranks nodes by the chances of calibration.py. A node's children depend on its path, so they are
scored when the node joins the tree. Each gets an integer key that packs its path's cost (the
negative log of its chance), its parent and its lane. The smallest unused key is the next node.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..candidates.choices import Choices
from ..candidates.lookup import MAX_VOCABULARY, ORDERS, Lookup, extend, look_up
from ..candidates.memory import Memory, recall
from ..candidates.sketches import GrammarSketches, was_forbidden
from ..candidates.successors import Successors, successors_of
from ..noise import gumbel_noise
from ..rounding import cdiv, next_power_of_2
from ..trees import Trees
from .calibration import LANES, OTHER, RECALLED, STRIDE, Calibration, Evidence, features_of

_NONE = tl.constexpr(2**31 - 1)
_NAT = tl.constexpr(1024)  # units of cost
_MAX_COST = tl.constexpr(2**18 - 2)
_FORBIDDEN = tl.constexpr(5.0)  # off the logit of a token that its grammar will probably forbid
_FLOOR = tl.constexpr(-30.0)  # of a log-probability

# A token of the lookup's that is no successor has this log-probability, or that if there are none.
_UNLISTED, _ALONE = tl.constexpr(-4.0), tl.constexpr(-2.0)
_MEAN_NOISE = tl.constexpr(0.5772)


class Scratch(NamedTuple):
    keys: Tensor  # [max_num_reqs, size, LANES]
    follows: Tensor  # [max_num_reqs, size, LANES]: each child's list of choices, or -1
    hashes: Tensor  # [max_num_reqs, size, ORDERS]
    depths: Tensor  # [max_num_reqs, size]
    survival: Tensor  # [max_num_reqs, size]: the chance that a node's whole path is accepted

    @classmethod
    def like(cls, trees: Trees) -> "Scratch":
        size, zeros = trees.parents.shape, trees.parents.new_zeros
        return cls(
            zeros(*size, LANES.value),
            zeros(*size, LANES.value),
            zeros(*size, ORDERS.value, dtype=torch.int64),
            zeros(size),
            zeros(size, dtype=torch.float32),
        )


@triton.jit
def _with_lookup(token: tl.tensor, found: tl.tensor, DRAFTED: tl.constexpr) -> tl.tuple:
    """The n-gram tables' tokens join a node's candidates, without duplicates.

    They take the lanes from DRAFTED on, but for OTHER. Each candidate also gets a bitmask of the
    lookups that predict it, as in `Evidence.matches`.
    """
    lane = tl.arange(0, LANES)[None, :]
    is_found = (lane >= DRAFTED) & (lane != OTHER)
    token = tl.where(is_found, found, token)
    matches = tl.zeros_like(token)
    for bit in tl.static_range(LANES - 1 - DRAFTED):
        source = OTHER + 1 + bit if bit < ORDERS else DRAFTED + bit - ORDERS
        same = token == tl.gather(found, tl.zeros_like(token) + source, 1)
        matches |= (same & (token >= 0)).to(tl.int32) << bit
    # The drafter's tokens differ, so each bit is set once among them.
    taken = tl.sum(tl.where(lane < DRAFTED, matches, 0), 1)[:, None]
    own_bit = tl.where(lane > OTHER, lane - OTHER - 1, tl.maximum(lane - DRAFTED, 0) + ORDERS)
    return tl.where(is_found & ((matches & ~taken) >> own_bit != 1), -1, token), matches


@triton.jit
def _as_if_drafted(
    token: tl.tensor,  # with the lookup's
    chance: tl.tensor,  # from `successors_of`
    draw: tl.tuple,  # the temperature, the seed and the position
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> tl.tensor:
    """A node's successors get the scores that `shortlist` gives to a drafter's tokens."""
    is_other, listed = tl.arange(0, LANES)[None, :] == OTHER, tl.sum(chance, 1)[:, None]
    scores = tl.where(chance > 0, tl.log(chance), tl.where(listed > 0, _UNLISTED, _ALONE))
    scores = tl.where(is_other, tl.log(tl.maximum(1 - listed, 0.01)), scores)
    if tl.max(draw[0]) > 0:
        noise = gumbel_noise(tl.maximum(token, 0), draw[1], draw[2], NOISED_ARGMAX, USE_FP64)
        scores += draw[0] * tl.where(is_other, _MEAN_NOISE, noise.to(tl.float32))
    scores = tl.where((token >= 0) | is_other, scores, -1e4)
    scores -= tl.max(scores, 1)[:, None]
    return tl.maximum(scores - tl.log(tl.sum(tl.exp(scores), 1))[:, None], _FLOOR)


@triton.jit(
    do_not_specialize=["requests", "nodes", "lists"],
    do_not_specialize_on_alignment=["idx_mapping_ptr"],
)
def _tuned_kernel(
    drafts_ptr: tl.tensor,
    choice_tokens_ptr: tl.tensor,
    choice_scores_ptr: tl.tensor,
    follows_ptr: tl.tensor,
    follows_stride: tl.tensor,
    table_ptr: tl.tensor,
    root_hashes_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    evidence: tl.tuple,
    scratch: tl.tuple,
    idx_mapping_ptr: tl.tensor,
    is_chain_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    requests: tl.tensor,
    nodes: tl.tensor,
    lists: tl.tensor,
    memory: tl.tuple,  # or None
    sketches: tl.tuple,  # or None
    grammars_ptr: tl.tensor,
    successors: tl.tuple,  # or None
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    SHARED_ENTRIES: tl.constexpr,
    OWN_ENTRIES: tl.constexpr,
    IS_PATH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SIZE: tl.constexpr,
    MAX_DEPTH: tl.constexpr,
    LISTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ENTRIES: tl.constexpr,
    MEMORY_ENTRIES: tl.constexpr,
    REQUESTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    keys_ptr, child_lists_ptr, hashes_ptr, depths_ptr, survival_ptr = scratch
    request = tl.minimum(tl.program_id(0) * REQUESTS + tl.arange(0, REQUESTS), requests - 1)[
        :, None
    ]
    slot = tl.load(idx_mapping_ptr + request)
    is_chain = tl.load(is_chain_ptr + slot) != 0
    temperature = tl.load(temperatures_ptr + slot)
    first_kind = 2 * (temperature > 0).to(tl.int32)
    lane, node = tl.arange(0, LANES)[None, :], tl.arange(0, BLOCK)[None, :]
    order, is_lookup = tl.maximum(lane - OTHER - 1, 0), lane > OTHER
    DRAFTED: tl.constexpr = OTHER if memory is None else RECALLED  # the drafter's lanes
    if memory is not None:
        is_recalled = (lane >= RECALLED) & (lane < OTHER)
        order = tl.where(is_recalled, lane - RECALLED, order)
        owner, expired = tl.load(memory[1] + slot), tl.load(memory[2])
    if sketches is not None:
        grammar, owner = tl.load(grammars_ptr + request), tl.load(sketches[3] + slot)
        written = tl.load(sketches[4])
    if successors is not None:
        seed, root_position = tl.load(successors[2] + slot), tl.load(successors[3] + slot) - 1

    # Each node's best open child, and the key that the node itself was taken with.
    offers = tl.full([REQUESTS, BLOCK], _NONE, tl.int32)
    taken = offers
    # The newest node.
    key = tl.zeros([REQUESTS, 1], tl.int32)
    depth = key
    own_list = key - (1 if LISTS == 0 else 0)
    hashes = tl.load(root_hashes_ptr + slot * ORDERS + order)

    for new in range(nodes + 1):
        entry = slot * SIZE + new
        may_look = is_lookup & ~is_chain if LISTS > 0 else is_lookup
        found = look_up(table_ptr + slot * ENTRIES, hashes, order, may_look, ENTRIES)
        if memory is not None:
            may_recall = is_recalled & ~is_chain
            recalled = recall(memory[0], owner, expired, hashes, order, may_recall, MEMORY_ENTRIES)
            found = tl.where(is_recalled, recalled, found)
        is_drafted = (own_list >= 0) & (lane < DRAFTED) & (lane < CHOICES)
        choice = own_list * CHOICES + lane
        at = request * LISTS * CHOICES + choice
        token = tl.load(choice_tokens_ptr + at, is_drafted, -1).to(tl.int32)
        drafted = tl.load(choice_scores_ptr + at, is_drafted, 0.0)
        drafted = tl.where(drafted > _FLOOR, drafted, _FLOOR)
        if follows_ptr is None:
            child_list = tl.where((own_list >= 0) & (own_list + 1 < lists), own_list + 1, -1)
        else:
            child_list = tl.load(follows_ptr + request * follows_stride + choice, is_drafted, -1)

        # A token that the drafter did not list gets the log-probability of its last choice, less 1.
        rest = tl.log(tl.maximum(1 - tl.sum(tl.where(is_drafted, tl.exp(drafted), 0.0), 1), 1e-6))
        last = tl.gather(drafted, tl.full(drafted.shape, min(CHOICES, DRAFTED) - 1, tl.int32), 1)
        drafted = tl.where(is_lookup & (own_list >= 0), last - 1, drafted)
        drafted = tl.where(lane == OTHER, rest[:, None], drafted)
        if memory is not None:
            drafted = tl.where(is_recalled & (own_list >= 0), last - 1, drafted)
        if successors is not None:
            is_undrafted = (own_list < 0) & ~is_chain
            successor, chance = successors_of(
                successors, slot, hashes, is_undrafted, OTHER + 1, SHARED_ENTRIES, OWN_ENTRIES
            )
            token = tl.where(is_undrafted, successor, token)
        token, matches = _with_lookup(token, found, DRAFTED)
        # The target cannot embed a prompt's media placeholder, or a drafter's padding.
        token = tl.where(token < VOCABULARY, token, -1)
        if successors is not None:
            draw = (temperature, seed, root_position + depth)
            scores = _as_if_drafted(token, chance, draw, NOISED_ARGMAX, USE_FP64)
            drafted = tl.where(own_list < 0, scores, drafted)

        kind = first_kind + (own_list < 0).to(tl.int32)
        features = features_of(drafted, matches, depth + 1, memory is not None)
        logits = tl.zeros([REQUESTS, LANES], tl.float32)
        for index in tl.static_range(len(features)):
            logits += tl.load(weights_ptr + kind * STRIDE + index) * features[index]
        if sketches is not None:
            is_out = was_forbidden(
                sketches, written, owner, grammar, hashes, order, is_lookup, token
            )
            logits -= tl.where(is_out, _FORBIDDEN, 0.0)
        logits = tl.where((token >= 0) | (lane == OTHER), tl.clamp(logits, -80.0, 80.0), -1e4)
        logits -= tl.log(tl.sum(tl.exp(logits), 1))[:, None]

        # A child always costs more than its parent, so nodes join in ascending order of their keys.
        cost = (key >> 13) + 1 + (tl.clamp(-logits, 0.0, 30.0) * _NAT).to(tl.int32)
        is_open = (token >= 0) & (key != _NONE) & (depth < MAX_DEPTH)
        if LISTS > 0:
            is_open &= ~is_chain | (lane == 0)
        keys = tl.where(is_open, tl.minimum(cost, _MAX_COST) << 13 | new << 5 | lane, _NONE)
        offers = tl.where(node == new, tl.min(keys, 1)[:, None], offers)
        taken = tl.where(node == new, key, taken)

        at = entry * LANES + lane
        tl.store(evidence[0] + at, token)
        tl.store(evidence[1] + at, drafted)
        tl.store(evidence[2] + at, matches)
        tl.store(evidence[3] + at, tl.exp(logits))
        tl.store(evidence[4] + entry, kind)
        tl.store(keys_ptr + at, keys)
        tl.store(child_lists_ptr + at, child_list)
        tl.store(hashes_ptr + entry * ORDERS + order, hashes, is_lookup)
        tl.store(depths_ptr + entry, depth)
        tl.debug_barrier()

        key = tl.min(offers, 1)[:, None]
        parent = tl.where(key == _NONE, 0, key >> 5 & 255)
        entry = slot * SIZE + parent
        siblings = tl.load(keys_ptr + entry * LANES + lane)
        own_token = tl.load(evidence[0] + entry * LANES + (key & 31))
        own_list = tl.load(child_lists_ptr + entry * LANES + (key & 31))
        depth = tl.load(depths_ptr + entry) + 1
        hashes = extend(tl.load(hashes_ptr + entry * ORDERS + order), own_token, order)
        is_next = (siblings > key) & ~is_chain & (not IS_PATH)
        next_sibling = tl.min(tl.where(is_next, siblings, _NONE), 1)
        offers = tl.where(node == parent, next_sibling[:, None], offers)

    is_live = (node > 0) & (taken != _NONE)
    parents = tl.where(is_live, taken >> 5 & 255, 0)
    tokens = tl.load(evidence[0] + (slot * SIZE + parents) * LANES + (taken & 31), is_live, -1)
    survival = tl.where(taken == _NONE, 0.0, tl.exp((taken >> 13) * (-1.0 / _NAT)))
    tl.store(drafts_ptr + request * (SIZE - 1) + node - 1, tokens, (node > 0) & (node < SIZE))
    if IS_PATH:  # a dead node too keeps the position that vLLM gives it
        parents = tl.maximum(node - 1, 0) + tl.zeros_like(parents)
    tl.store(parents_ptr + slot * SIZE + node, parents, node < SIZE)
    tl.store(survival_ptr + slot * SIZE + node, survival, node < SIZE)


def build_tuned(
    choices: Choices,  # may hold no lists
    follows: Tensor | None,
    lookup: Lookup,
    calibration: Calibration,
    temperatures: Tensor,  # [max_num_reqs]
    evidence: Evidence,  # written
    scratch: Scratch,  # written
    trees: Trees,
    idx_mapping: Tensor,  # [requests]
    nodes: int,  # the rest of the N are dead
    memory: Memory | None = None,
    depth: int | None = None,  # the lists that are filled, if not all. Needs `follows` to be None.
    grammar_sketches: GrammarSketches | None = None,
    vocabulary: int = MAX_VOCABULARY,  # the target's. No node gets a token past it.
    is_path: bool = False,  # each node gets only its likeliest child
    successors: Successors | None = None,
) -> Tensor:
    """The parents go to `trees`. The tokens are returned as [requests, N], likeliest first."""
    assert choices.tokens.is_contiguous() and choices.scores.is_contiguous()
    drafts = idx_mapping.new_empty(len(idx_mapping), trees.size - 1, dtype=torch.int64)
    tile = 1 if idx_mapping.is_cuda else next_power_of_2(len(idx_mapping))
    sketches, grammars = None, None
    if grammar_sketches:
        kept, grammars, owners = grammar_sketches
        sketches = (kept.table, kept.bits, kept.owners, owners, kept.latest)
    learned: tuple[Any, ...] = (None, None, False, 0, 0)
    if successors:
        shared, own, noise = successors.shared, successors.own, successors.noise
        pointers = (shared, own, noise.seeds, lookup.lengths)
        learned = (pointers, noise.argmax, noise.use_fp64, len(shared), own.shape[2])
    _tuned_kernel[(cdiv(len(idx_mapping), tile),)](
        drafts,
        *choices,
        follows,
        0 if follows is None else follows.stride(0),
        lookup.table,
        lookup.hashes,
        calibration.weights,
        temperatures,
        tuple(evidence),
        tuple(scratch),
        idx_mapping,
        trees.is_chain,
        trees.parents,
        len(idx_mapping),
        nodes,
        depth or choices.tokens.shape[1],
        memory and (memory.table, memory.owners, memory.expired),
        sketches,
        grammars,
        *learned,
        IS_PATH=is_path,
        VOCABULARY=vocabulary,
        SIZE=trees.size,
        MAX_DEPTH=trees.max_depth,
        LISTS=choices.tokens.shape[1],
        CHOICES=choices.tokens.shape[2],
        ENTRIES=lookup.table.shape[1],
        MEMORY_ENTRIES=len(memory.table) if memory else 0,
        REQUESTS=tile,
        BLOCK=max(32, next_power_of_2(trees.size)),
        num_warps=1,
    )
    return drafts
