"""This module makes the batch of trees that the layers' kernels are timed on."""

import torch
from torch import Tensor

from graft.experimental.tree.layers.rows import TreeRows
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place

PAGE = 16
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # Qwen3-8B's
FLASH_SPLITS = 32  # vLLM's, in a CUDA graph
COLD_BYTES = 150 << 20  # past L2, as each layer's KV is in a real step


def random(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16)


def kv_caches(layers: int, blocks: int) -> Tensor:
    return random(layers, blocks, PAGE, KV_HEADS, 2 * HEAD_DIM).transpose(2, 3)


def shuffled_table(batch: int, tokens: int) -> Tensor:
    return torch.randperm(batch * (tokens // PAGE + 1)).view(batch, -1).int()


def placed(
    rows: int, depth: int, table: Tensor, context: int, room: int = 0
) -> tuple[TreeRows, Trees]:
    """The first nodes of each tree are a chain of that depth, and the rest branch off it.

    The trees have space for at least `room` nodes.
    """
    batch = len(table)
    trees = Trees.allocate(batch, max(room, rows - 1), depth, table.device)
    trees.parents[:, 1:rows] = torch.arange(rows - 1) % depth
    starts = torch.arange(0, batch * rows + 1, rows, dtype=torch.int32)
    ids, lengths = starts.new_ones(batch * rows), starts.new_full([batch], context + rows)
    place(ids, ids.long(), starts, torch.arange(batch), 0 * lengths, trees)
    return TreeRows(starts, lengths, table, PAGE, batch * rows, rows), trees
