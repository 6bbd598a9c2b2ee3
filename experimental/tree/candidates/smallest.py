"""These Triton helpers select the few smallest of some thousand values, inside another kernel."""

import triton
import triton.language as tl

_IS_EMULATED = tl.constexpr(triton.knobs.runtime.interpret)  # where `tl.topk` is one quick call


@triton.jit
def one_by_one(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each row's COUNT smallest keys come out in order. Keys must differ, and not be negative."""
    best = tl.zeros([keys.shape[0], COUNT], tl.int32)
    floor = tl.zeros([keys.shape[0]], tl.uint32)
    for rank in range(COUNT):
        # A key that was taken already wraps around, past all others.
        floor += tl.min(keys.to(tl.uint32) - floor[:, None], 1)
        best = tl.where(tl.arange(0, COUNT)[None, :] == rank, floor.to(tl.int32)[:, None], best)
        floor += 1
    return best


@triton.jit
def smallest(
    gaps: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's COUNT smallest gaps come out in order: their columns, and the gaps to 1e-4."""
    WIDTH: tl.constexpr = gaps.shape[1]
    STEPS: tl.constexpr = 2**25 // WIDTH  # in one nat, up to a gap of 63
    steps = tl.where(exists, (tl.minimum(gaps, 63.0) * STEPS).to(tl.int32), 64 * STEPS - 1)
    keys = steps * WIDTH + tl.arange(0, WIDTH)[None, :]
    best = -tl.topk(-keys, COUNT) if _IS_EMULATED else one_by_one(keys, COUNT)
    return best % WIDTH, (best // WIDTH).to(tl.float32) / STEPS
