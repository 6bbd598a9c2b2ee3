import pytest
import torch

from graft.experimental.tree.builders.star import build_star
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.trees import Trees


@pytest.mark.parametrize(
    ("nodes", "depth", "width"), [(1, 1, 1), (12, 4, 3), (10, 4, 3), (255, 5, 51), (30, 2, 8)]
)
def test_the_chain_comes_first_and_runners_up_are_leaves_beside_it(device, nodes, depth, width):
    torch.manual_seed(nodes)
    tokens = torch.randint(1000, (2, depth, width), device=device)
    trees = Trees.allocate(3, nodes, depth, device)
    trees.is_chain[0] = True
    idx_mapping = torch.tensor([2, 0], device=device)

    star, chain = build_star(Choices(tokens, tokens.float()), trees, idx_mapping).tolist()

    assert star == (tokens[0].T.flatten().tolist() + [-1] * nodes)[:nodes]
    assert trees.parents[2].tolist() == [0, *(list(range(depth)) * nodes)[:nodes]]
    assert chain == tokens[1, :, 0].tolist() + [-1] * (nodes - depth)
