"""A group of thread blocks computes one branch together, with this barrier and these matmuls.

The work between two barriers, a phase, is cut into about TILES tiles, and a block takes every
`blocks`-th one. So the result is the same for any number of blocks. Each block keeps its own copy
of the hidden state, in float32.
"""

import triton
import triton.language as tl

_TOP_BIT = tl.constexpr(-(2**31))


@triton.jit
def barrier(counter_ptr: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> None:
    """Each block waits until every block of its group has arrived.

    The arrivals add up to 2**31, so the last one flips the counter's top bit, which the others
    watch, and leaves the lower bits at 0 for the next use.
    """
    tl.debug_barrier()
    arrival = tl.where(block == 0, _TOP_BIT - (blocks - 1), 1)
    before = tl.atomic_add(counter_ptr, arrival, sem="acq_rel")
    now = before + arrival
    while (before ^ now) >= 0:
        now = tl.atomic_add(counter_ptr, 0, sem="acquire")
    tl.debug_barrier()


@triton.constexpr_function
def share_of(size: int, tiles: int) -> int:
    return triton.next_power_of_2(triton.cdiv(size, tiles))


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def normalize(vector: tl.tensor, weight_ptr: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = vector.shape[0]
    weight = tl.load(weight_ptr + tl.arange(0, SIZE)).to(tl.float32)
    return vector * tl.rsqrt(tl.sum(vector * vector) / SIZE + EPSILON) * weight


@triton.jit
def times(matrix_ptr: tl.tensor, row: tl.tensor, exists: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """The given rows of the matrix are multiplied by the vector."""
    SIZE: tl.constexpr = vector.shape[0]
    rows = read(matrix_ptr + row[:, None] * SIZE + tl.arange(0, SIZE)[None, :], exists[:, None])
    return tl.sum(rows * vector[None, :], 1)


@triton.jit
def project(
    out_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    vector: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = share_of(SIZE, TILES)
    for first in range(block * ROWS, SIZE, blocks * ROWS):
        row = first + tl.arange(0, ROWS)
        tl.store(out_ptr + row, times(matrix_ptr, row, row < SIZE, vector), row < SIZE)


@triton.jit
def add_up(parts_ptr: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, share_of(PARTS, 1))[:, None]
    return tl.sum(read(parts_ptr + part * SIZE + tl.arange(0, SIZE)[None, :], part < PARTS), 0)
