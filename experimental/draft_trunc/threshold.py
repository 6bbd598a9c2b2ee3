"""A step's best threshold keeps the drafts whose chances pay for the experts that they add.

Each further row adds fewer experts. So a few sure drafts can make many doubtful ones worth keeping,
and every threshold on a ladder is tried.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from .prices import Experts

_RUNGS = 64  # the first keeps every draft, and the last none


@triton.jit(do_not_specialize=["rows", "others"])
def _threshold_kernel(
    result_ptr: tl.tensor,
    chances_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    rows: tl.tensor,
    others: tl.tensor,
    price: tl.tensor,  # in tokens, of reading all the experts
    LOG_MISS: tl.constexpr,
    RUNGS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rung = tl.arange(0, RUNGS)
    threshold = (rung * rung).to(tl.float32) / ((RUNGS - 2) * (RUNGS - 2))
    kept, tokens = tl.zeros([RUNGS], tl.float32), tl.zeros([RUNGS], tl.float32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        is_draft = tl.load(drafts_ptr + row, row < rows, 0) > 0
        chance = tl.load(chances_ptr + row, is_draft, -1.0)[None, :]
        is_kept = chance >= threshold[:, None]
        kept += tl.sum(is_kept.to(tl.float32), 1)
        tokens += tl.sum(tl.where(is_kept, chance, 0.0), 1)
    is_best = rung == tl.argmax(tokens + price * tl.exp(LOG_MISS * (others + kept)), 0)
    tl.store(result_ptr, tl.sum(tl.where(is_best, threshold, 0.0)))
    tl.store(result_ptr + 1, tl.sum(tl.where(is_best, kept, 0.0)))
    tl.store(result_ptr + 2, tl.sum(tl.where(is_best, tokens, 0.0)))


def best_threshold(
    chances: Tensor,  # [rows], in float32
    drafts: Tensor,  # [rows]: each one's number in its request, or 0 if it is no draft
    others: int,  # the step's rows that are no drafts
    experts: Experts,
    tokens_a_set: float,
) -> Tensor:
    """The result is the threshold, the count of drafts that reach it, and their chances' sum."""
    result, price = chances.new_empty(3), tokens_a_set * experts.sets(math.inf)
    constants = (math.log(max(experts.miss, 1e-9)), _RUNGS, 128)
    _threshold_kernel[(1,)](result, chances, drafts, len(chances), others, price, *constants)
    return result
