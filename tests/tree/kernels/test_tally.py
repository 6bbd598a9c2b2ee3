import torch

from graft.experimental.tree.kernels.tally import tally
from tests.tree.kernels.random_trees import path_to, random_batch


def test_each_verified_and_each_accepted_node_counts_once(device):
    batch = random_batch(device, 0, 40, [5, 9, 2])
    expected, lengths = torch.ones(2, 41, dtype=torch.int64), []
    for request, _, parents in batch.requests():
        path = path_to(parents, len(parents) - 1)
        batch.trees.paths[batch.slots[request], : len(path)] = torch.tensor(path)
        lengths.append(len(path))
        expected[0, : len(parents)] += 1
        expected[1, path] += 1
    counts = torch.ones_like(expected, device=device)
    tally(counts, batch.row_starts, batch.slots, torch.tensor(lengths, device=device), batch.trees)
    assert counts.tolist() == expected.tolist()
