"""The short way through top-k and top-p, against vLLM's own kernel on every row."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.experimental.tree.verify.filters import Filters, pick_tokens
from graft.experimental.tree.verify.walk import Noise, walk
from tests.tree.random_trees import random_batch

FILTERS = [(20, 0.8), (5, 1.0), (0, 0.9), (64, 0.95), (1, 0.5), (0, 1.0), (2, 0.01), (31, 0.999)]


def rows_of(batch, by_slot):
    return by_slot[batch.slots].repeat_interleave(batch.row_starts.diff())


def sample_both_ways(
    device, seed, vocabulary, requests, step, filters=FILTERS, far=0, allowed=None
):
    """Logits are multiples of `step`, and the tokens of the nodes are likely."""
    torch.manual_seed(seed)
    batch = random_batch(device, seed, 7, [*range(3, 3 + requests)], vocabulary=2)
    rows, slots = len(batch.positions), len(batch.trees.slots)
    logits = torch.randn(rows, vocabulary, device=device) * (1 + 4 * torch.rand(rows, 1)).to(device)
    logits[:, :2] = logits.amax(1, keepdim=True) + 2 * torch.randn(rows, 2, device=device) + 2
    logits[::5, 9:] = -torch.inf  # as under a grammar
    logits[:, 2:6] -= far
    if allowed:
        logits[:, :allowed] = torch.randn(rows, allowed, device=device)
        logits[:, allowed:] = -torch.inf
    logits = (logits / step).round() * step / 0.7
    top_k, top_p = zip(*(filters[slot % len(filters)] for slot in range(slots)), strict=True)
    top_k = [min(k or vocabulary, vocabulary) for k in top_k]
    given = Filters(torch.tensor(top_k, device=device).int(), torch.tensor(top_p, device=device))
    seeds = torch.arange(slots, device=device) * 2**40 + seed
    noise = Noise(gumbel_noised_argmax, torch.full_like(given.top_p, 0.7), seeds, False)
    step = (batch.positions, batch.row_starts, batch.slots, batch.trees, noise)

    by_row = [rows_of(batch, each) for each in given]
    expected, _ = walk(apply_top_k_top_p_triton(logits.clone(), *by_row), *step)
    picks, left = pick_tokens(logits, given, *step[:-1], noise)
    sampled, lengths = walk(apply_top_k_top_p_triton(logits, *left), *step, picks)
    assert sampled.tolist() == expected.tolist()
    assert requests < 100 or lengths.max() > 2
    return float(((left.top_k < vocabulary) | (left.top_p < 1)).float().mean())


@pytest.mark.parametrize(("vocabulary", "step"), [(10, 1e-4), (300, 1e-4), (300, 0.5)])
def test_the_tokens_are_those_of_vllms_kernel(device, vocabulary, step):
    assert sample_both_ways(device, vocabulary, vocabulary, 8, step) < 0.7


def test_so_they_are_where_its_sums_underflow_and_it_keeps_every_token(device):
    assert sample_both_ways(device, 2, 10, 8, 1e-4, [(20, 0.3), (0, 0.3)], far=30) > 0.9


@pytest.mark.parametrize("allowed", [2, 3, 6])
def test_so_they_are_where_top_p_reaches_the_last_token_that_is_left(device, allowed):
    filters = [(0, 0.9), (20, 0.95), (2, 0.9), (3, 0.99)]
    sample_both_ways(device, allowed, 10, 12, 1e-4, filters, allowed=allowed)


def test_the_usual_filters_leave_vllms_kernel_few_rows(device):
    assert sample_both_ways(device, 1, 300, 8, 1e-4, [(20, 0.8), (20, 0.95), (20, 1.0)]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [8, 400])  # vLLM has other kernels for few rows
@pytest.mark.parametrize("step", [1e-4, 0.125, 0.5])
def test_they_are_so_with_a_real_vocabulary_and_bfloat16s_ties(device, requests, step):
    left = [sample_both_ways(device, seed, 151936, requests, step) for seed in range(8)]
    print(f"FIGURE step {step}: {sum(left) / 8:.3f} of the rows were left")
    assert sum(left) / 8 < 0.5
