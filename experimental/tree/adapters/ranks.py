"""All tensor-parallel ranks take the first rank's trees.

Each rank builds trees from its own scores, which rounding can set apart. Ranks that verified
different nodes in one row would sum the outputs of different tokens, and the answer would change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.distributed import get_tp_group


def from_first_rank(
    drafts: Tensor,  # [requests, N]
    idx_mapping: Tensor,  # [requests]
    tables: Sequence[Tensor],  # each [max_num_reqs, N + 1] in words of four bytes, written
) -> Tensor:
    """One broadcast carries the first rank's drafts and tables. The drafts are returned."""
    group = get_tp_group()
    if group.world_size == 1:
        return drafts
    words = [table.view(torch.int32) for table in tables]
    parts = [drafts.int(), *(table[idx_mapping] for table in words)]
    message = group.broadcast(torch.cat(parts, 1))
    drafts, *rows = message.split([part.shape[1] for part in parts], 1)
    for table, own in zip(words, rows, strict=True):
        table[idx_mapping] = own
    return drafts.long()
