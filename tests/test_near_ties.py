"""The judge of seeded outputs, against vLLM's own sampler and on cases with known gaps."""

import math
import statistics

import pytest
import torch
from vllm import SamplingParams

from tests.engines import engine, random_prompts
from tests.near_ties import ALL_LOGPROBS, gap, replay, seeded_gaps

PROMPTS = random_prompts(*range(2, 14))
EXACT = 1e-4


def seeded(first_seed, **others):
    return [
        SamplingParams(
            seed=first_seed + index,
            temperature=(1.0, 0.7, 1.5)[index % 3],
            top_p=(0.95, 0.7, 1.0, 0.8)[index % 4],
            max_tokens=6,
            ignore_eos=True,
            **others,
        )
        for index in range(len(PROMPTS))
    ]


@pytest.fixture(scope="module")
def runs(models):
    with engine(models.dense, enforce_eager=True, max_logprobs=-1) as plain:
        reference = plain.generate(PROMPTS, seeded(0, **ALL_LOGPROBS))
        return reference, plain.generate(PROMPTS, seeded(100))


def test_the_sampled_token_has_no_gap(runs, device):
    reference, _ = runs
    cut_mattered = 0
    for output, prompt, params in zip(reference.outputs, PROMPTS, seeded(0), strict=True):
        steps = replay(output, prompt, params, device)
        for token, logprobs, noise in zip(output.token_ids, *steps, strict=True):
            assert gap(token, logprobs, noise, params) < EXACT
            cut_mattered += token != (logprobs + noise).argmax()
    assert cut_mattered > 0


@pytest.mark.emulated  # in bfloat16, equal logits can lie on both sides of the cut
def test_every_other_token_has_a_gap(runs, device):
    reference, _ = runs
    for output, prompt, params in zip(reference.outputs, PROMPTS, seeded(0), strict=True):
        steps = replay(output, prompt, params, device)
        for token, logprobs, noise in zip(output.token_ids, *steps, strict=True):
            others = set(range(len(logprobs))) - {token}
            assert min(gap(other, logprobs, noise, params) for other in others) > EXACT


def test_outputs_from_other_seeds_are_far_from_ties(runs, device):
    reference, other = runs
    assert seeded_gaps(reference, reference, PROMPTS, seeded(0), device) == []
    gaps = seeded_gaps(other, reference, PROMPTS, seeded(0), device)
    print(f"FIGURE other seeds: {gaps}")
    assert len(gaps) > len(PROMPTS) / 2 and min(gaps) > EXACT
    assert statistics.median(gaps) > 0.5  # beyond any tolerance on a GPU, too


@pytest.mark.parametrize(
    ("probabilities", "noise", "top_p", "token", "expected"),
    [
        pytest.param([0.5, 0.25, 0.25], [0, 0.6, 0], 1.0, 1, math.log(2) - 0.6, id="runner-up"),
        pytest.param([0.6, 0.3, 0.1], [0, 0, 9], 0.75, 2, math.log(3), id="far-outside"),
        pytest.param([0.9, 0.1], [0, 9], 0.89, 1, math.log(9 * 11 / 89), id="mass-lets-it-in"),
        pytest.param([0.9, 0.1], [0, 9], 0.91, 0, math.log(91 / 81), id="mass-cuts-the-winner"),
        pytest.param([0.5, 0.26, 0.24], [0, 0, 9], 0.6, 2, math.log(26 / 24), id="trades-in"),
        pytest.param([0.5, 0.26, 0.24], [0, 9, 0], 0.6, 0, math.log(26 / 24), id="trades-out"),
        pytest.param([0.5, 0.26, 0.24], [5, 0, 0], 0.6, 2, math.log(50 / 24), id="edge-but-loses"),
    ],
)
def test_a_gap_is_the_distance_to_a_tie_or_to_the_cut(probabilities, noise, top_p, token, expected):
    logprobs, params = torch.tensor(probabilities).log(), SamplingParams(top_p=top_p)
    assert gap(token, logprobs, torch.tensor(noise), params) == pytest.approx(expected, abs=1e-5)
