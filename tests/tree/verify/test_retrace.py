import pytest
import torch
from torch.nn import functional as F
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.tree.noise import Noise
from graft.experimental.tree.verify.retrace import retrace
from graft.experimental.tree.verify.walk import walk
from tests.tree.random_trees import random_batch


@pytest.mark.parametrize("seed", range(4))
def test_the_samples_alone_give_the_walks_path(device, seed):
    torch.manual_seed(seed)
    batch = random_batch(device, seed, 40, [3, 17, 30, 8, 5, 9], vocabulary=2)
    trees, slots = batch.trees, batch.idx_mapping
    zeros = torch.zeros(len(trees.parents), device=device)
    logits = torch.randn(len(batch.input_ids), 2, device=device)
    noise = Noise(gumbel_noised_argmax, zeros, zeros.long(), False)
    sampled, lengths = walk(logits, batch.positions, batch.query_start_loc, slots, trees, noise)
    expected = trees.paths.clone()
    trees.paths.zero_()

    retrace(F.pad(sampled, (0, trees.size - sampled.shape[1]), value=-1), lengths, slots, trees)

    assert lengths.max() > 1
    for slot, length in zip(slots, lengths, strict=True):
        assert torch.equal(trees.paths[slot, :length], expected[slot, :length])
