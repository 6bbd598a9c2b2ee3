"""The input projection runs before the assistant's layers, and the head after them."""

import triton
import triton.language as tl

from graft.experimental.tree.interface.kernels import add_noise, smallest

from .group import barrier, project, read, share_of, times


@triton.jit
def enter(
    token: tl.tensor,
    state_ptr: tl.tensor,  # [BACKBONE]
    model: tl.tuple,
    entry_ptr: tl.tensor,
    group: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The token's embedding and the previous state are projected to the first layer's input."""
    counter_ptr, block, blocks = group
    ROWS: tl.constexpr = share_of(model.HIDDEN, TILES)
    column = tl.arange(0, share_of(model.BACKBONE, 1))[None, :]
    exists = column < model.BACKBONE
    for first in range(block * ROWS, model.HIDDEN, blocks * ROWS):
        row = first + tl.arange(0, ROWS)
        matrix_at = model.pre_projection + row[:, None] * (2 * model.BACKBONE) + column
        embedding = read(model.embeddings + token * model.BACKBONE + column, exists)
        embedding *= tl.load(model.embedding_scale).to(tl.float32)
        products = read(matrix_at, exists) * embedding
        products += read(matrix_at + model.BACKBONE, exists) * read(state_ptr + column, exists)
        tl.store(entry_ptr + row, tl.sum(products, 1))
    barrier(counter_ptr, block, blocks)
    return tl.load(entry_ptr + tl.arange(0, model.HIDDEN))


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, tl.clamp(values, -1e30, 1e30), -1e30)


@triton.jit
def score_tokens(
    hidden: tl.tensor,
    draw: tl.tuple,  # temperature, seed and position
    model: tl.tuple,
    scratch: tl.tuple,
    group: tl.tuple,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The candidates' noised logits go to the scratch.

    The head groups the vocabulary under centroids, and scores only the best centroids' tokens.
    """
    counter_ptr, block, blocks = group
    project(scratch.centroid_scores, model.centroids, hidden, block, blocks, model.CENTROIDS, TILES)
    barrier(counter_ptr, block, blocks)

    scores = _finite(tl.load(scratch.centroid_scores + tl.arange(0, model.CENTROIDS)))
    gaps = tl.max(scores) - scores
    # `smallest` tells gaps apart only up to 63, and these are not logits.
    gaps *= 63 / tl.maximum(tl.max(gaps), 1e-30)
    opened, _ = smallest(gaps[None, :], True, model.OPENED)
    opened = tl.reshape(opened, [model.OPENED])

    SCORED: tl.constexpr = model.OPENED * model.MEMBERS
    ROWS: tl.constexpr = share_of(SCORED, TILES)
    for first in range(block * ROWS, SCORED, blocks * ROWS):
        place = first + tl.arange(0, ROWS)
        centroid = tl.gather(opened, place // model.MEMBERS, 0)
        token = tl.load(model.members + centroid * model.MEMBERS + place % model.MEMBERS)
        is_suppressed = tl.load(model.is_suppressed + token)
        logits = times(model.head, token, place < SCORED, hidden)
        logits = tl.where(is_suppressed, -1e30, _finite(logits))[None, :]
        if draw[0] > 0:
            logits = add_noise(logits, token[None, :], *draw, NOISED_ARGMAX, USE_FP64)
        tl.store(scratch.logits + place[None, :], logits)
        tl.store(scratch.tokens + place, token.to(tl.float32))
    barrier(counter_ptr, block, blocks)


@triton.jit
def write_list(
    tokens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scratch: tl.tuple,
    SCORED: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    PICKS: tl.constexpr = share_of(CHOICES + (CHOICES == 1), 1)
    logits = tl.load(scratch.logits + tl.arange(0, SCORED))
    gaps = tl.max(logits) - logits
    log_total = tl.log(tl.sum(tl.exp(-gaps)))
    place, gap = smallest(gaps[None, :], True, PICKS)
    rank = tl.arange(0, PICKS)[None, :]
    tl.store(tokens_ptr + rank, tl.load(scratch.tokens + place).to(tl.int64), rank < CHOICES)
    tl.store(scores_ptr + rank, -gap - log_total, rank < CHOICES)
