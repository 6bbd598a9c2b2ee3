import math

import pytest
import torch

from graft.experimental.tree.builders.best_first import build_best_first
from graft.experimental.tree.builders.survival import Odds, grade_chain, predict_survival
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.trees import Trees
from tests.tree.builders.test_best_first import random_choices
from tests.tree.random_trees import path_to


@pytest.mark.parametrize(("nodes", "depth", "count"), [(1, 1, 1), (20, 2, 3), (70, 6, 70)])
def test_survival_is_the_product_of_the_chances_along_the_path(device, nodes, depth, count):
    choices = Choices(*(part.to(device) for part in random_choices(nodes, depth, count, 5.0)))
    trees, idx_mapping = (
        Trees.allocate(3, nodes, depth, device),
        torch.tensor([2, 0], device=device),
    )
    predictions, odds = torch.rand(3, depth, device=device), Odds.like(trees)
    drafts = build_best_first(choices, trees, idx_mapping)

    predict_survival(drafts, choices, predictions, idx_mapping, trees, odds)

    for request, slot in enumerate(idx_mapping.tolist()):
        tokens, parents = [None, *drafts[request].tolist()], trees.parents[slot].tolist()

        def chance(step, token, request=request, slot=slot):
            if token == -1:
                return 0.0
            rank = choices.tokens[request, step].tolist().index(token)
            drafted, first = (
                choices.scores[request, step].exp().tolist(),
                predictions[slot, step].item(),
            )
            return (1 - first) * drafted[rank] / (1 - drafted[0]) if rank else first

        expected = [
            math.prod(chance(step, tokens[n]) for step, n in enumerate(path_to(parents, node)[1:]))
            for node in range(nodes + 1)
        ]
        assert odds.survival[slot].tolist() == pytest.approx(expected, abs=1e-4)
        assert (odds.survival[slot] <= odds.survival[slot][parents]).all()


@pytest.mark.parametrize(
    ("path", "verdict"),
    [
        ([0], (1, 1)),
        ([0, 1], (2, 1)),
        ([0, 1, 2], (3, 0)),
        ([0, 3, 5], (1, 1)),
        ([0, 1, 4], (2, 1)),
    ],
)
def test_the_estimator_is_graded_on_first_choices_alone(device, path, verdict):
    trees = Trees.allocate(1, 5, 3, device)
    odds = Odds.like(trees)
    trees.parents[0] = torch.tensor([0, 0, 1, 0, 1, 3])
    odds.is_first[0] = torch.tensor([0, 1, 1, 0, 0, 1])
    trees.paths[0, : len(path)] = torch.tensor(path)
    idx_mapping, sampled, rejected = torch.tensor(
        [[0], [len(path)], [6 - len(path)]], device=device
    )
    assert tuple(map(int, grade_chain(idx_mapping, sampled, rejected, trees, odds))) == verdict
