"""Random batches of trees, placed as the verifier places them."""

import itertools
import random
from dataclasses import dataclass

import torch

from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place


def path_to(parents, node):
    return [*path_to(parents, parents[node]), node] if node else [0]


def random_parents(generator, nodes, max_depth):
    parents, depths = [0], [0]
    for _ in range(nodes):
        shallow = [node for node, depth in enumerate(depths) if depth < max_depth]
        parents.append(generator.choice(shallow[-generator.choice([1, 3, len(shallow)]) :]))
        depths.append(depths[parents[-1]] + 1)
    return parents


@dataclass
class Batch:
    trees: Trees
    parents: list  # for each request, of its scheduled nodes
    contexts: list
    idx_mapping: torch.Tensor
    query_start_loc: torch.Tensor
    input_ids: torch.Tensor
    positions: torch.Tensor

    def requests(self):
        """(index, first row, parents) of each request."""
        return zip(itertools.count(), self.query_start_loc.tolist(), self.parents)


def random_batch(
    device, seed, nodes, contexts, vocabulary=6, prefill_length=0, max_depth=9, spare=2
):
    """The first request has all its nodes. The scheduler may have trimmed the others."""
    generator = random.Random(seed)
    trees = Trees.allocate(len(contexts) + spare, nodes, max_depth, device)
    idx_mapping = generator.sample(range(len(trees.parents)), len(contexts))
    parents, tokens, positions = [], [], []
    for slot, context in zip(idx_mapping, contexts, strict=True):
        tree = random_parents(generator, nodes, max_depth)
        trees.parents[slot] = torch.tensor(tree)
        rows = generator.randint(1, nodes + 1) if parents else nodes + 1
        parents.append(tree[:rows])
        tokens += [0, *generator.choices(range(-1, vocabulary), k=rows - 1)]
        positions += range(context, context + rows)

    def tensor(values, dtype):
        return torch.tensor(values, dtype=dtype, device=device)

    batch = Batch(
        trees,
        parents,
        contexts,
        tensor(idx_mapping, torch.int64),
        tensor([0, *itertools.accumulate(map(len, parents))], torch.int32),
        tensor(tokens, torch.int32),
        tensor(positions, torch.int64),
    )
    prefill_lengths = torch.full_like(trees.idx_mapping, prefill_length)
    place(
        batch.input_ids,
        batch.positions,
        batch.query_start_loc,
        batch.idx_mapping,
        prefill_lengths,
        trees,
    )
    return batch
