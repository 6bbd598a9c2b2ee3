import random

import pytest
import torch

from graft.experimental.tree.layers.attention.cache import CacheTable, compact_cache
from graft.experimental.tree.verify.compact import compact_rows
from tests.tree.random_trees import path_to, random_batch


def accept_random_paths(device, seed):
    """The kernels' common arguments, and the rows that must move: sources, then targets."""
    torch.manual_seed(seed)
    batch = random_batch(device, seed, 40, [3, 17, 30, 8])
    lengths, sources, targets = [], [], []
    for request, start, parents in batch.requests():
        path = path_to(parents, random.Random(seed).randrange(len(parents) // 2, len(parents)))
        batch.trees.paths[batch.idx_mapping[request], : len(path)] = torch.tensor(path)
        lengths.append(len(path))
        sources += [start + node for node in path]
        targets += range(start, start + len(path))
    assert sources != targets
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    return (batch.query_start_loc, batch.idx_mapping, lengths, batch.trees), sources, targets


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_the_path_move_to_the_front_once(device, seed):
    arguments, sources, targets = accept_random_paths(device, seed)
    tensors = [
        torch.arange(170, dtype=torch.int32, device=device),
        torch.randn(170, 1500, device=device),
        torch.randn(170, 50, device=device).half()[:, :33],
    ]
    expected = [tensor.clone() for tensor in tensors]
    for tensor in expected:
        tensor[targets] = tensor[sources]

    compact_rows([*tensors, tensors[1]], *arguments)

    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("seed", range(3))
def test_kv_of_the_path_moves_once_in_every_layout_and_group(device, seed):
    arguments, sources, targets = accept_random_paths(device, seed)
    two_groups = torch.randn(48, 16, 3, 128, device=device).transpose(1, 2)
    head_major = torch.randn(2, 12, 32, 1024, device=device).half().transpose(0, 1)
    caches = [(two_groups, 0), (two_groups, 1), (head_major, 0)]
    slot_mappings = torch.stack([torch.randperm(384)[:170], 384 + torch.randperm(384)[:170]]).to(
        device
    )
    expected = {id(cache): cache.clone() for cache, _ in caches}
    for cache, group in caches:
        source, target, page = (
            slot_mappings[group, sources],
            slot_mappings[group, targets],
            cache.shape[2],
        )
        expected[id(cache)][target // page, :, target % page] = cache[
            source // page, :, source % page
        ]

    shares_the_first_layers_kv = caches[0]
    compact_cache(CacheTable.of([*caches, shares_the_first_layers_kv]), slot_mappings, *arguments)

    assert all(cache.equal(expected[id(cache)]) for cache, _ in caches)
