import pytest
import torch

from graft.experimental.tree.sizing.tally import tally, tally_outcomes
from graft.experimental.tree.trees import Trees
from tests.tree.random_trees import path_to, random_batch


def test_each_verified_and_each_accepted_node_counts_once(device):
    batch = random_batch(device, 0, 40, [5, 9, 2])
    expected, lengths = torch.ones(2, 41, dtype=torch.int64), []
    for request, _, parents in batch.requests():
        path = path_to(parents, len(parents) - 1)
        batch.trees.paths[batch.idx_mapping[request], : len(path)] = torch.tensor(path)
        lengths.append(len(path))
        expected[0, : len(parents)] += 1
        expected[1, path] += 1
    counts = torch.ones_like(expected, device=device)
    tally(
        counts,
        batch.query_start_loc,
        batch.idx_mapping,
        torch.tensor(lengths, device=device),
        batch.trees,
    )
    assert counts.tolist() == expected.tolist()


def test_unequal_trees_count_as_equal_ones_of_their_mean_size(device):
    batch = random_batch(device, 0, 7, [5, 9])
    numbers = torch.zeros_like(batch.trees.parents)
    numbers[batch.idx_mapping[0]] = torch.tensor([9, 1, 1, 2, 2, 3, 3, 3]).to(numbers)
    batch.trees.paths[batch.idx_mapping[0], :4] = torch.tensor([0, 1, 2, 6]).to(numbers)
    counts, lengths = torch.zeros(2, 8, dtype=torch.int64, device=device), torch.tensor([4, 1])
    tally(
        counts,
        batch.query_start_loc,
        batch.idx_mapping,
        lengths.to(device),
        batch.trees,
        (numbers, 3),
    )
    assert counts.tolist() == [[2, 2, 2, 2, 0, 0, 0, 0], [2, 2, 0, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("path", "rescues", "full"),
    [([0], 0, 0), ([0, 1], 0, 0), ([0, 2], 1, 0), ([0, 1, 4], 0, 1), ([0, 1, 5], 1, 1)],
)
def test_rescues_and_full_accepts_ignore_dead_nodes(device, path, rescues, full):
    trees, counts = Trees.allocate(2, 6, 3, device), torch.zeros(3, device=device).long()
    trees.parents[1] = torch.tensor([0, 0, 0, 1, 1, 1, 4])
    trees.depths[1] = torch.tensor([0, 1, 1, 2, 2, 2, 3])
    trees.tokens[1] = torch.tensor([9, 1, 2, -1, 3, 4, -1])
    trees.paths[1, : len(path)] = torch.tensor(path)
    tally_outcomes(counts, *torch.tensor([[1], [len(path)]], device=device), trees)
    assert counts.tolist() == [4, rescues, full]
