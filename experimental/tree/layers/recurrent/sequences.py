"""In a graph that serves any batch, the requests after the trees are plain sequences of rows.

Only the device knows where they begin, and a program for each possible request would idle for long.
So a kernel has a few programs, which stride over the requests until they meet one with no rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..rows import TreeRows


class Sequences(NamedTuple):
    rows: TreeRows  # of the whole batch
    # [requests, 2]: the state after so many of a request's rows goes to that block too, unless 0
    checkpoints: Tensor

    def arguments(self) -> tuple[tuple[Tensor | int, ...], int]:
        """A kernel takes these two as `batch` and `requests`."""
        starts, lengths, table, block_size = self.rows[:4]
        return (starts, lengths, table, table.stride(0), block_size, self.checkpoints), len(lengths)


@triton.jit
def rows_of(batch: tl.tuple, request: tl.tensor, requests: tl.tensor) -> tl.tensor:
    starts_at, exists = batch[0] + request, request < requests
    return tl.load(starts_at + 1, exists, 0) - tl.load(starts_at, exists, 0)


@triton.jit
def locate(batch: tl.tuple, request: tl.tensor) -> tl.tuple:
    """The result is the first row, the rows, whether any came before, the block, the checkpoint."""
    start, length = tl.load(batch[0] + request), tl.load(batch[1] + request)
    rows = tl.load(batch[0] + request + 1) - start
    block = tl.load(batch[2] + request * batch[3] + (length - 1) // batch[4]).to(tl.int64)
    checkpoint = tl.load(batch[5] + 2 * request)
    its_block = tl.where(checkpoint > 0, tl.load(batch[5] + 2 * request + 1), 0).to(tl.int64)
    return start.to(tl.int64), rows, length > rows, block, checkpoint, its_block
