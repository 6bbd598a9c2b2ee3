"""`TreeRows` tells a layer's kernels where a batch's trees lie."""

from typing import NamedTuple

from torch import Tensor

from ..rounding import cdiv


class TreeRows(NamedTuple):
    """The requests that have trees come first in the batch. A padded request has no rows."""

    query_start_loc: Tensor  # [requests + 1]
    seq_lens: Tensor  # [requests]: of the context and the tree together
    # [requests, columns]. Block 0 is unused. A recurrent state lies in the column of the last row.
    block_table: Tensor
    block_size: int  # tokens for each column
    num_tokens: int  # rows of all the trees
    max_query_len: int  # rows of the largest tree
    # A drafter's earlier nodes are in the cache but not among the rows. This is then the first
    # row's node, or 0 if every row stands in for the root.
    first_node: int | None = None
    # Only `Trees.num_trees` says how many requests have trees, and the sizes here are upper bounds.
    is_on_device: bool = False
    # With that, attention also takes the other requests, whose rows see all earlier ones.
    has_sequences: bool = False

    @property
    def mean_query_len(self) -> int:
        return min(self.max_query_len, cdiv(self.num_tokens, len(self.seq_lens)))
