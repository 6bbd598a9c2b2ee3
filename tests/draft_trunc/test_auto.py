"""`--trunc auto` keeps the drafts that pay for their experts."""

import random

import numpy as np
import pytest
import torch

from graft.engine.state import RunnerState
from graft.experimental.draft_trunc.cut import Cut
from graft.experimental.draft_trunc.prices import Experts, Prices, Timing
from graft.experimental.draft_trunc.threshold import best_threshold
from tests.engines import control, engine, greedy, load_pair, runner_of, thorough

EXPERTS, LADDER = Experts(128, 8), np.float32(np.arange(64) ** 2) / np.float32(62**2)


def reference(chances, others, price):
    """The threshold, the drafts that reach it, and their chances' sum."""
    kept = chances >= LADDER[:, None]
    counts, tokens = kept.sum(1), (kept * chances).sum(1)
    best = np.argmax(tokens - price * 16 * (1 - (15 / 16) ** (others + counts)))
    return LADDER[best], counts[best], tokens[best]


def on_device(device, chances, others, price):
    rows = torch.tensor([1.0, *chances], dtype=torch.float32, device=device)
    drafts = torch.arange(len(rows), dtype=torch.int32, device=device)
    return best_threshold(rows, drafts, others, EXPERTS, price).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_no_other_threshold_gains_more(device, seed):
    draw = np.random.default_rng(seed)
    chances = draw.random(draw.choice([1, 15, 300]), np.float32) ** draw.choice([1, 4, 12])
    others, price = int(draw.choice([1, 3, 20])), draw.uniform(0.1, 3)
    expected = reference(chances, others, price)
    assert on_device(device, chances, others, price)[1:] == pytest.approx(expected[1:], rel=1e-4)


def test_a_sure_copy_gets_30_nodes_and_a_guess_none_unless_a_prefill_reads_every_expert(device):
    sure, guess = 0.97 ** np.arange(1, 31), 0.3 * 0.6 ** np.arange(30)
    assert on_device(device, sure, 1, 0.4)[1] == 30
    assert on_device(device, guess, 1, 0.4)[1] == 0
    assert on_device(device, guess[:8], 400, 0.4)[1] == 8


def throughput(requests, ms_a_set, threshold):
    """Requests now copy and now guess. A few steps stall, and after a few the server is idle."""
    draw, prices, tokens, ms = random.Random(0), Prices(), 0, 0
    for _ in range(600):
        trees = [
            draw.choices([(0.95, 0.93), (0.6, 0.6), (0.3, 0.7)], [1, 3, 3])[0]
            for _ in range(requests)
        ]
        chances = np.concatenate([first * ratio ** np.arange(15) for first, ratio in trees])
        tau = (
            reference(chances, requests, prices.tokens_a_set)[0] if threshold is None else threshold
        )
        kept = chances[chances >= tau]
        sets, gained = EXPERTS.sets(requests + len(kept)), requests + kept.sum()
        forward = 2.5 + ms_a_set * sets
        seen = forward * draw.gauss(1, 0.02) + 50 * (draw.random() < 0.01)
        period = seen + 1 + 5000 * (draw.random() < 0.02)
        prices.observe(Timing(16 * requests, sets, gained, seen, period))
        tokens, ms = tokens + gained, ms + forward + 1
    return tokens / ms


@pytest.mark.parametrize("ms_a_set", [0.1, 0.5, 2.0])
@pytest.mark.parametrize("requests", [1, 4, 32])
def test_on_a_simulated_moe_it_is_as_fast_as_the_best_fixed_threshold(requests, ms_a_set):
    fixed = [throughput(requests, ms_a_set, tau) for tau in (0, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7)]
    auto = throughput(requests, ms_a_set, None)
    print(f"FIGURE {auto / max(fixed):.3f} of the best")
    assert auto > 0.99 * max(fixed) > min(fixed)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "tree", [thorough({}), {"tree": "best-first", "nodes": 15}], ids=["chain", "tree"]
)
def test_the_price_decides_the_cut_and_never_a_token(pairs, tmp_path, monkeypatch, tree):
    target, drafter, prompts, expected = load_pair(pairs, "moe")
    settings, verified = {"trunc": 0, "control": tmp_path / "control"} | tree, []
    with engine(target, drafter, settings=settings) as moe:
        control(tmp_path / "control", "tau auto uncut_every 1000")
        (cut,) = (each for each in RunnerState.of(runner_of(moe)).steps if isinstance(each, Cut))
        for price in (None, 0.0, 1e6):
            if price is not None:
                monkeypatch.setattr(Prices, "tokens_a_set", price)
            run = moe.generate(prompts[:1], greedy(16))
            assert run.tokens == [expected["greedy_token_ids"][0][:16]]
            verified.append(run.verified_per_step)
    assert verified[1] == 15 >= verified[0] >= verified[2] == 0
    assert cut.auto.prices.ms > 0 and len(cut.auto.steps) == 1
