"""The Triton kernel serves the interpreter, and GPUs without thread block clusters.

One program takes a row: a radix select of a byte a pass, then one pass that writes in order.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load_keys(scores_ptr: tl.tensor, ids: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The unsigned keys order as the scores do, with one key for both zeros and 0 for NaN."""
    scores = tl.load(scores_ptr + ids, ids < length, 0.0)
    if scores.dtype == tl.bfloat16:  # by its bits, since the interpreter has no bfloat16
        bits = scores.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
    else:
        bits = scores.to(tl.uint32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(bits == magnitude, 0x80000000 + magnitude, 0x80000000 - magnitude)
    return tl.where(magnitude > 0x7F800000, 0, keys)


@triton.jit(
    do_not_specialize=["scores_stride", "columns"],
    do_not_specialize_on_alignment=["scores_ptr", "starts_ptr", "ends_ptr", "out_ptr"],
)
def _select_kernel(
    scores_ptr: tl.tensor,
    scores_stride: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_row_stride: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = 0
    if starts_ptr is not None:
        start = tl.minimum(tl.maximum(tl.load(starts_ptr + row), 0), columns)
    length = tl.maximum(tl.minimum(tl.load(ends_ptr + row), columns), start) - start
    scores_ptr += row * scores_stride + start
    out_ptr += row * out_row_stride
    lane = tl.arange(0, BLOCK)
    if length <= k:
        for first in range(0, k, BLOCK):
            ids = first + lane
            tl.store(
                out_ptr + ids.to(tl.int64) * out_stride, tl.where(ids < length, ids, -1), ids < k
            )
        return

    digit = tl.arange(0, 256)
    kth = tl.zeros([], tl.uint32)  # the leading bytes of the k-th key
    need = k + 0 * length  # how many to take of the keys with those bytes
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, length, BLOCK):
            leading = _load_keys(scores_ptr, first + lane, length) >> shift
            matches = (first + lane < length) & (leading >> 8 == kth)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=matches)
        at_least = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts
        found = tl.max(tl.where(at_least >= need, digit, 0), 0)
        need -= tl.sum(tl.where(digit > found, counts, 0), 0)
        kth = kth << 8 | found.to(tl.uint32)

    written = 0
    for first in range(0, length, BLOCK):
        ids = first + lane
        keys = _load_keys(scores_ptr, ids, length)
        tied = ((ids < length) & (keys == kth)).to(tl.int32)
        taken = ((ids < length) & (keys > kth)) | ((tied > 0) & (tl.cumsum(tied, 0) <= need))
        places = written + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(out_ptr + places.to(tl.int64) * out_stride, ids, taken)
        written += tl.sum(taken.to(tl.int32), 0)
        need -= tl.sum(tied, 0)


def select(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    rows, columns = scores.shape
    block = 4096 if scores.is_cuda else min(1 << 17, triton.next_power_of_2(max(columns, 256)))
    _select_kernel[(rows,)](
        scores,
        scores.stride(0),
        starts,
        ends,
        out,
        *out.stride(),
        columns,
        out.shape[1],
        BLOCK=block,
        num_warps=16,
    )
