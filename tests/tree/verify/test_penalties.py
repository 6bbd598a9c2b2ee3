import pytest
import torch

from graft.experimental.tree.verify.penalties import Penalties, apply_penalties
from tests.tree.random_trees import path_to, random_batch


@pytest.mark.parametrize(("nodes", "vocabulary"), [(1, 6), (40, 70), (255, 5000)])
def test_a_nodes_history_is_its_own_path(device, nodes, vocabulary):
    torch.manual_seed(nodes)
    batch = random_batch(device, nodes, nodes, [5, 9, 2])
    idx_mapping = len(batch.trees.parents)
    strengths = torch.rand(3, idx_mapping) + 0.5
    strengths[:, batch.idx_mapping[2]] = torch.tensor([1, 0, 0])
    words = torch.randint(-(2**31), 2**31, (idx_mapping, vocabulary // 32 + 1)).int()
    generated = torch.randint(-3, 3, (idx_mapping, vocabulary)).clamp(0).int()
    logits = torch.randn(len(batch.positions), vocabulary)

    expected, rows, every = logits.clone(), [], torch.arange(vocabulary)
    for request, start, parents in batch.requests():
        slot = int(batch.idx_mapping[request])
        repetition, frequency, presence = strengths[:, slot]
        in_prompt, tokens = (
            words[slot, every // 32] >> every % 32 & 1,
            batch.trees.tokens[slot].cpu(),
        )
        for node in range(len(parents)):
            rows.append((slot, node))
            count = generated[slot] + (every == tokens[path_to(parents, node)[1:], None]).sum(0)
            row = logits[start + node]
            scaled = torch.where(row > 0, row / repetition, row * repetition)
            row = torch.where(count + in_prompt > 0, scaled, row)
            expected[start + node] = row - frequency * count - presence * (count > 0)

    penalties = Penalties(*(each.to(device) for each in (*strengths, words, generated)))
    logits = logits.to(device)
    apply_penalties(
        logits, *torch.tensor(rows, device=device).T.contiguous(), penalties, batch.trees
    )
    torch.testing.assert_close(logits.cpu(), expected)
