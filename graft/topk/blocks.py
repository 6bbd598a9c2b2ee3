"""Block-sparse attention selects for each head, and always keeps a row's first and last blocks."""

import torch
from torch import Tensor

from graft.topk import stable_topk


def select_blocks(
    scores: Tensor,  # [rows, heads, blocks]
    ends: Tensor,  # [rows or more]: the blocks that each row sees
    first: int,
    last: int,
    out: Tensor,  # [rows, heads, k], contiguous: ascending, and padded with -1
) -> None:
    rows, heads, blocks = scores.shape
    block, ends = torch.arange(blocks, device=scores.device), ends[:rows, None].clamp(max=blocks)
    is_kept = ((block < first) | (block >= ends - last))[:, None]
    ranked = scores.masked_fill(is_kept, torch.inf).reshape(rows * heads, blocks)
    stable_topk(ranked, None, ends.expand(rows, heads).flatten(), out.view(rows * heads, -1))
