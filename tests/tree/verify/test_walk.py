import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, gumbel_sample

from graft.experimental.tree.verify.walk import Noise, walk
from tests.tree.random_trees import random_batch


def follow(parents, tokens, sampled):
    path = [0]
    for node in range(1, len(parents)):
        if parents[node] == path[-1] and tokens[node] == sampled[path[-1]]:
            path.append(node)
    return path


def run(batch, logits, temperature=0.0, use_fp64=False):
    seeds = torch.arange(len(batch.trees.idx_mapping), device=logits.device) * 2**40 - 7
    noise = Noise(
        gumbel_noised_argmax, torch.full_like(seeds.float(), temperature), seeds, use_fp64
    )
    return noise, walk(
        logits, batch.positions, batch.query_start_loc, batch.idx_mapping, batch.trees, noise
    )


@pytest.mark.parametrize(("temperature", "use_fp64"), [(0.0, False), (1.0, False), (1.0, True)])
@pytest.mark.parametrize(("nodes", "vocabulary"), [(1, 2), (40, 2), (255, 3), (3, 20001)])
def test_the_path_follows_what_vllm_samples_at_each_node(
    device, nodes, vocabulary, temperature, use_fp64
):
    torch.manual_seed(nodes)
    batch = random_batch(device, nodes, nodes, [3, 50, 900], min(vocabulary, 3))
    logits = torch.randn(len(batch.positions), vocabulary, device=device).round()  # with ties
    noise, (sampled, lengths) = run(batch, logits, temperature, use_fp64)

    for request, start, parents in batch.requests():
        slot, rows = batch.idx_mapping[request], slice(start, start + len(parents))
        at_each_node = gumbel_sample(
            logits[rows],
            slot.repeat(len(parents)),
            noise.temperatures,
            noise.seeds,
            batch.positions[rows],
            apply_temperature=False,
            is_drafting=False,
            use_fp64=use_fp64,
        ).tolist()
        path = follow(parents, batch.trees.tokens[slot].tolist(), at_each_node)
        assert batch.trees.paths[slot, : lengths[request]].tolist() == path
        assert sampled[request, : len(path)].tolist() == [at_each_node[node] for node in path]


def test_a_path_of_the_full_depth_is_accepted_with_its_bonus_token(device):
    batch = random_batch(device, 0, 4, [3], max_depth=4)
    batch.trees.parents[batch.idx_mapping] = torch.tensor([0, 0, 1, 2, 3], device=device).int()
    batch.trees.tokens[batch.idx_mapping] = torch.tensor([0, 0, 1, 2, 3], device=device).int()
    _, (sampled, lengths) = run(batch, torch.eye(5, device=device))
    assert (sampled.tolist(), lengths.tolist()) == ([[0, 1, 2, 3, 4]], [5])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_logits_give_a_token_of_the_vocabulary(device, temperature):
    batch = random_batch(device, 0, 7, [3])
    _, (sampled, lengths) = run(batch, torch.full((8, 5000), torch.nan, device=device), temperature)
    assert set(sampled[0, : lengths[0]].tolist()) == {0}
