import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, gumbel_sample

from graft.experimental.tree.candidates.shortlist import noise_of, shortlist
from graft.experimental.tree.verify.walk import Noise


def draws(device, rows, temperatures):
    idx_mapping = torch.arange(rows, device=device) % len(temperatures)
    seeds = torch.arange(len(temperatures), device=device) + 2**40
    noise = Noise(gumbel_noised_argmax, torch.tensor(temperatures, device=device), seeds, False)
    return idx_mapping, 7 + torch.arange(rows, device=device), noise


@pytest.mark.parametrize(
    ("vocabulary", "count"), [(8, 8), (300, 1), (300, 40), (5000, 5), (151936, 32)]
)
def test_it_is_the_top_of_the_noised_log_softmax(device, vocabulary, count):
    torch.manual_seed(count)
    logits = 3 * torch.randn(5, vocabulary + 3, device=device)[:, :vocabulary]
    logits[0, :count] += 20  # all in one group
    how = draws(device, 5, [0.0, 1.0, 0.6])
    every = torch.arange(vocabulary, device=device).repeat(5, 1)
    expected = (logits + noise_of(every, *how)).log_softmax(-1)

    tokens, scores = shortlist(logits, count, *how)
    torch.testing.assert_close(scores, expected.topk(count).values, atol=1e-3, rtol=0)
    torch.testing.assert_close(scores, expected.gather(1, tokens), atol=1e-3, rtol=0)
    assert all(len(set(row)) == count for row in tokens.tolist())


def test_a_perfect_drafters_first_choice_is_what_vllm_samples(device):
    torch.manual_seed(0)
    logits = torch.randn(24, 700, device=device)
    idx_mapping, positions, noise = draws(device, 24, [0.0, 1.0, 0.6, 2.0])
    sampled = gumbel_sample(
        logits, idx_mapping, noise.temperatures, noise.seeds, positions, True, is_drafting=False
    )
    assert (
        shortlist(logits, 4, idx_mapping, positions, noise).tokens[:, 0].tolist()
        == sampled.tolist()
    )
    assert (sampled != logits.argmax(1)).sum() > 10


def test_nan_masked_tokens_and_padding_rows_stay_in_the_vocabulary(device):
    logits = torch.full((3, 130), -torch.inf, device=device)
    logits[0], logits[1, 129] = torch.nan, 1.0
    idx_mapping, positions, noise = draws(device, 3, [1.0])
    idx_mapping[2] = -1
    tokens, scores = shortlist(logits, 32, idx_mapping, positions, noise)
    assert tokens.min() >= 0 and tokens.max() < 130 and scores.isfinite().all()
    assert tokens[1, 0] == 129
