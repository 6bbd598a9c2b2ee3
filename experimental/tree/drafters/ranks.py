"""Gives all tensor-parallel ranks the first rank's trees.

Each rank builds trees from its own scores, which rounding can set apart. Ranks that verified
different nodes in one row would sum the outputs of different tokens, and the answer would change.
"""

import torch
from torch import Tensor
from vllm.distributed import get_tp_group


def from_first_rank(
    drafts: Tensor,  # [requests, N]
    slots: Tensor,  # [requests]
    parents: Tensor,  # [slots, N + 1], written
    survival: Tensor | None,  # likewise, if it decides how the requests share a step's rows
) -> Tensor:
    """Returns the drafts. One broadcast carries everything."""
    group = get_tp_group()
    if group.world_size == 1:
        return drafts
    tables = [parents] if survival is None else [parents, survival.view(torch.int32)]
    parts = [drafts.int(), *(table[slots] for table in tables)]
    message = group.broadcast(torch.cat(parts, 1))
    drafts, *rows = message.split([part.shape[1] for part in parts], 1)
    for table, own in zip(tables, rows, strict=True):
        table[slots] = own
    return drafts.long()
