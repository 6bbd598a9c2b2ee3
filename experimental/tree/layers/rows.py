"""Where a batch's trees lie, for the kernels."""

from typing import NamedTuple

from torch import Tensor


class TreeRows(NamedTuple):
    """The requests that have trees, which come first in the batch. Padding has no rows."""

    starts: Tensor  # [requests + 1]
    lengths: Tensor  # [requests]: of the context and the tree together
    # [requests, columns]. Block 0 is unused. A recurrent state lies in the column of the last row.
    block_table: Tensor
    block_size: int  # tokens for each column
    most: int  # rows of the largest tree
    mean: int | None = None  # rows of the usual tree, if that is another
