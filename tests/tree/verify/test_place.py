import pytest
import torch

from graft.experimental.tree.verify.place import place
from tests.tree.random_trees import path_to, random_batch


@pytest.mark.parametrize("nodes", [1, 6, 31, 32, 100, 255])
def test_nodes_get_the_position_of_their_depth_and_the_mask_of_their_path(device, nodes):
    batch = random_batch(device, nodes, nodes, contexts=[7, 300, 1])
    for request, start, parents in batch.requests():
        slot = batch.idx_mapping[request]
        assert batch.trees.idx_mapping[request] == slot
        masks = batch.trees.ancestors[slot].cpu().numpy()
        positions = batch.positions[start:].tolist()
        for node in range(len(parents)):
            path = path_to(parents, node)
            assert positions[node] == batch.contexts[request] + len(path) - 1
            assert int.from_bytes(masks[node].tobytes(), "little") == sum(1 << n for n in path)


def test_dead_nodes_stay_dead_but_can_be_embedded(device):
    batch = random_batch(device, 0, 63, contexts=[5])
    tokens = batch.trees.tokens[batch.idx_mapping[0]]
    assert (tokens == -1).any()
    assert batch.input_ids.equal(tokens.clamp(min=0))


def test_rows_that_were_cut_are_dead(device):
    batch = random_batch(device, 0, 15, contexts=[5])
    is_dead = torch.arange(16, device=device) % 3 == 1
    arguments = (
        batch.query_start_loc,
        batch.idx_mapping,
        torch.zeros_like(batch.trees.idx_mapping),
        batch.trees,
    )
    place(batch.input_ids, batch.positions, *arguments, is_dead)
    assert (batch.trees.tokens[batch.idx_mapping[0]] == -1).equal(is_dead)


def test_padding_of_a_request_in_prefill_is_dead(device):
    batch = random_batch(device, 0, 15, contexts=[4, 5], prefill_length=5)
    in_prefill, decoding = batch.trees.tokens[batch.idx_mapping]
    assert (in_prefill == -1).all()
    assert (decoding >= 0).any()
