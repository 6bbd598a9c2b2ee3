"""A fork picks the W nodes that the drafter continues in its next pass.

Each of a request's W rows is called a lane, and fills one list of candidates in each pass. Lane 0
always continues the chain of first choices, so that the first K lists lie along that chain, as
`Choices` requires. The other lanes' lists come after them, pass by pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from graft.experimental.tree.interface.kernels import Choices, Trees


@triton.constexpr_function
def _padded(size: int) -> int:
    return triton.next_power_of_2(size)


@triton.jit
def pick(
    tokens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    follows_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    path_scores: tl.tensor,  # [padded W], so far
    request: tl.tensor,
    step: tl.tensor,
    writes_follows: tl.tensor,
    IS_BEST_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    LISTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane gets a token, the lane that drafted it, and its path's score."""
    RANKS: tl.constexpr = _padded(CHOICES)
    lane, rank = tl.arange(0, _padded(WIDTH)), tl.arange(0, RANKS)[None, :]
    is_lane = lane < WIDTH
    was_drafted = lane < tl.where(step == 1, 1, WIDTH)
    old_list = request * LISTS + tl.load(lists_ptr + (step - 1) * WIDTH + lane, was_drafted, 0)
    at, exists = old_list[:, None] * CHOICES + rank, was_drafted[:, None] & (rank < CHOICES)
    bids = tl.load(scores_ptr + at, exists, 0.0) + path_scores[:, None]
    bids = tl.where(bids > -1e30, bids, -1e30)
    bids = tl.where(exists, bids, float("-inf"))

    # A choice is named by lane * RANKS + rank.
    name = lane[:, None] * RANKS + rank
    picked = tl.where(step == 1, lane, lane * RANKS)
    if IS_BEST_FIRST:
        left = tl.where(name == 0, float("-inf"), bids)
        for new in range(1, WIDTH):
            best = tl.min(tl.where(left == tl.max(left), name, 2**30))
            picked = tl.where(lane == new, best, picked)
            left = tl.where(name == best, float("-inf"), left)
    picked = tl.where(is_lane, picked, 0)

    is_picked = (name[None, :, :] == picked[:, None, None]) & is_lane[:, None, None]
    new_list = tl.load(lists_ptr + step * WIDTH + lane, is_lane, 0)
    follows = tl.max(tl.where(is_picked, new_list[:, None, None], -1), 0)
    tl.store(follows_ptr + at, follows, exists & writes_follows)
    source = picked // RANKS
    source_list = request * LISTS + tl.load(lists_ptr + (step - 1) * WIDTH + source)
    token = tl.load(tokens_ptr + source_list * CHOICES + picked % RANKS)
    return token, source, tl.sum(tl.sum(tl.where(is_picked, bids[None, :, :], 0.0), 2), 1)


@triton.jit(do_not_specialize=["step"])
def _fork_kernel(
    input_ids_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    path_scores_ptr: tl.tensor,
    follows_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    step: tl.tensor,
    IS_BEST_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    LISTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, _padded(WIDTH))
    row, is_lane = request * WIDTH + lane, lane < WIDTH
    lists = (tokens_ptr, scores_ptr, follows_ptr, lists_ptr)
    so_far = tl.load(path_scores_ptr + row, is_lane & (step > 1), 0.0)
    token, source, path_scores = pick(
        *lists, so_far, request, step, True, IS_BEST_FIRST, WIDTH, LISTS, CHOICES
    )
    tl.debug_barrier()
    tl.store(path_scores_ptr + row, path_scores, is_lane)
    tl.store(input_ids_ptr + row, token, is_lane)
    tl.store(sources_ptr + row, tl.where(step == 1, request, request * WIDTH + source), is_lane)

    node = (1 + (step - 1) * WIDTH + lane)[:, None]
    parent = tl.where(step == 1, 0, 1 + (step - 2) * WIDTH + source)[:, None]
    word = tl.arange(0, WORDS)[None, :]
    ancestors_ptr += request * SIZE * WORDS + word
    seen = tl.load(ancestors_ptr + parent * WORDS) | tl.where(node // 32 == word, 1 << node % 32, 0)
    tl.store(ancestors_ptr + node * WORDS, seen, is_lane[:, None])


def fork(
    input_ids: Tensor,  # [requests * W], written
    sources: Tensor,  # [requests * W], written: the row of the last pass that each row continues
    path_scores: Tensor,  # [requests, W], read and written
    follows: Tensor,  # written for the last pass's lists
    drafted: Trees,  # by request; the ancestors of this pass's nodes are written
    choices: Choices,
    lists: Tensor,  # [K, W], from `list_of`
    step: int,  # the next pass, from 1
    is_best_first: bool,  # or else each lane keeps to the branch that it took first
) -> None:
    width, (_, list_count, count) = lists.shape[1], choices.tokens.shape
    _fork_kernel[(len(input_ids) // width,)](
        input_ids,
        sources,
        path_scores,
        follows,
        drafted.ancestors,
        *choices,
        lists,
        step,
        IS_BEST_FIRST=is_best_first,
        WIDTH=width,
        LISTS=list_count,
        CHOICES=count,
        SIZE=drafted.size,
        WORDS=drafted.ancestors.shape[2],
        num_warps=1 if width <= 8 else 8,
    )
