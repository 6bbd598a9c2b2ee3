import heapq

import pytest
import torch

from graft.experimental.tree.builders.best_first import build_best_first
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.trees import Trees
from tests.tree.random_trees import path_to


def most_probable_prefixes(tokens, scores, nodes):
    """Expands every child of a node that is taken, which the kernel avoids."""
    heap, taken = [(0.0, ())], []
    while heap and len(taken) <= nodes:
        cost, prefix = heapq.heappop(heap)
        taken.append(prefix)
        if len(prefix) < len(tokens):
            for token, score in zip(tokens[len(prefix)], scores[len(prefix)], strict=True):
                heapq.heappush(heap, (cost - score, (*prefix, token)))
    return taken[1:]


def build(device, choices, nodes, is_chain=False):
    """The prefix that each live node spells, for each request."""
    requests, depth, _ = choices.tokens.shape
    trees = Trees.allocate(requests + 1, nodes, depth, device)
    trees.is_chain.fill_(is_chain)
    idx_mapping = torch.arange(requests, 0, -1, device=device)
    drafts = build_best_first(Choices(*(part.to(device) for part in choices)), trees, idx_mapping)
    return [
        [
            tuple(tokens[step - 1] for step in path_to(parents, node)[1:])
            for node in range(1, nodes + 1)
            if tokens[node - 1] != -1
        ]
        for tokens, parents in zip(
            drafts.tolist(), trees.parents[idx_mapping].tolist(), strict=True
        )
    ]


def random_choices(seed, depth, count, sharpness=3.0):
    torch.manual_seed(seed)
    top = (sharpness * torch.randn(2, depth, 300)).log_softmax(-1).topk(count)
    return Choices(top.indices, top.values)


@pytest.mark.parametrize(
    ("nodes", "depth", "count", "sharpness"),
    [(1, 1, 1, 3), (7, 15, 7, 9), (63, 15, 63, 6), (40, 2, 3, 3), (255, 6, 255, 4)],
)
def test_nodes_are_the_most_probable_prefixes_in_order(device, nodes, depth, count, sharpness):
    choices = random_choices(nodes, depth, count, sharpness)
    expected = [
        most_probable_prefixes(tokens.tolist(), scores.tolist(), nodes)
        for tokens, scores in zip(*choices, strict=True)
    ]
    assert build(device, choices, nodes) == expected


def test_a_chain_has_the_full_depth_in_the_first_slots(device):
    choices = random_choices(0, depth=5, count=15, sharpness=0.1)
    chains = choices.tokens[:, :, 0].tolist()
    expected = [[tuple(chain[:length]) for length in range(1, 6)] for chain in chains]
    assert build(device, choices, 15, is_chain=True) == expected


def test_nan_scores_give_dead_nodes(device):
    choices = random_choices(0, depth=3, count=4)
    choices.scores[0, 1:] = torch.nan
    choices.scores[1] = torch.nan
    assert build(device, choices, 15) == [[(token,) for token in choices.tokens[0, 0].tolist()], []]
