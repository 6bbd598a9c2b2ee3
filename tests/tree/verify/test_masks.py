import pytest
import torch

from graft.experimental.tree.verify.masks import UNREACHABLE, DeviceMasks, apply_masks
from tests.tree.random_trees import random_batch


@pytest.mark.parametrize(("nodes", "vocabulary"), [(1, 6), (40, 70), (255, 20001)])
def test_each_verified_node_takes_its_mask_or_goes_out_of_reach(device, nodes, vocabulary):
    """The host has masks for whole trees, of which the device verifies prefixes."""
    torch.manual_seed(nodes)
    batch, requests = random_batch(device, nodes, nodes, [5, 9, 2, 4]), [3, 0, 1]
    bits = torch.randint(-(2**31), 2**31, (5, -(-vocabulary // 32))).int()
    of_node = torch.randint(-1, len(bits), (len(requests), nodes + 1)).int()
    of_node[:, 0] = 0
    padded = torch.randn(len(batch.positions), vocabulary + 3)

    expected, tokens, every = (
        padded.clone(),
        batch.trees.tokens.cpu().clone(),
        torch.arange(vocabulary),
    )
    for request, masks in zip(requests, of_node, strict=True):
        start, slot = int(batch.query_start_loc[request]), int(batch.idx_mapping[request])
        for node, mask in enumerate(masks[: len(batch.parents[request])]):
            if mask >= 0:
                is_forbidden = bits[mask, every // 32] >> every % 32 & 1 == 0
                expected[start + node, every[is_forbidden]] = -torch.inf
            elif tokens[slot, node] >= 0:
                tokens[slot, node] = UNREACHABLE.value

    padded = padded.to(device)
    inputs = (each.to(device) for each in (bits, of_node, torch.tensor(requests).int()))
    apply_masks(
        padded[:, :vocabulary],
        DeviceMasks(*inputs),
        batch.query_start_loc,
        batch.idx_mapping,
        batch.trees,
    )
    assert torch.equal(padded.cpu(), expected)
    assert torch.equal(batch.trees.tokens.cpu(), tokens)
