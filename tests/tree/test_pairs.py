"""Trained pairs, against the results of the DDTree authors' reference implementation."""

import pytest
from vllm import SamplingParams

from tests.engines import NEAR_TIE, engine, first_difference_gaps, greedy, load_pair, thorough


def best_first(nodes):
    return {"tree": "best-first", "nodes": nodes, "scores": "drafter"}


@pytest.mark.emulated
@pytest.mark.parametrize("nodes", [15, thorough(31), thorough(63)])
@pytest.mark.parametrize("name", ["dense", thorough("moe")])
def test_tokens_and_tokens_a_step_match_the_reference(pairs, name, nodes):
    target, drafter, prompts, expected = load_pair(pairs, name)
    with engine(target, drafter, settings=best_first(nodes)) as tree:
        run = tree.generate(prompts, greedy(96))
    # The reference also counts what each last step accepts past the 96th token.
    steps = expected[f"best-first-{nodes}"]["tokens_each_step"]
    wanted = 95 * len(steps) / sum(map(len, steps))
    print(f"FIGURE {name}, {nodes} nodes: {run.tokens_per_step:.3f} against {wanted}")
    assert run.tokens == expected["greedy_token_ids"]
    assert run.tokens_per_step == pytest.approx(wanted, rel=0.02)


@pytest.mark.emulated
@pytest.mark.parametrize("name", [thorough("dense"), "moe"])
def test_seeded_sampling_equals_no_speculation(pairs, name):
    target, drafter, prompts, _ = load_pair(pairs, name)
    params = [
        SamplingParams(temperature=(1.0, 0.7)[seed % 2], seed=seed, max_tokens=16, ignore_eos=True)
        for seed in range(len(prompts))
    ]
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    with engine(target, drafter, settings={"tree": "best-first", "nodes": 15}) as tree:
        run = tree.generate(prompts, params)
    assert run.tokens == expected.tokens
    assert run.counts["side_branches"] > len(prompts)


@pytest.mark.emulated
@pytest.mark.thorough
def test_tuned_scores_gain_a_quarter_on_the_drafters(pairs):
    target, drafter, prompts, expected = load_pair(pairs, "dense")
    with engine(target, drafter, settings={"tree": "best-first", "nodes": 63}) as tree:
        run = tree.generate(prompts, greedy(96))
    print(f"FIGURE tuned: {run.tokens_per_step:.3f}")
    assert run.tokens == expected["greedy_token_ids"]
    assert run.tokens_per_step >= 1.25 * expected["best-first-63"]["tokens_per_step"]


@pytest.mark.gpu
def test_63_nodes_gain_on_the_chain_and_differ_only_at_near_ties(pairs):
    target, drafter, prompts, _ = load_pair(pairs, "dense")
    with engine(target) as plain:
        reference = plain.generate(prompts, greedy(96, logprobs=5))
    with engine(target, drafter) as stock:
        chain = stock.generate(prompts, greedy(96))
    with engine(target, drafter, settings=best_first(63)) as tree:
        run = tree.generate(prompts, greedy(96))

    gaps = first_difference_gaps(run, reference)
    print(f"FIGURE tree {run.tokens_per_step:.3f}, gaps {gaps}")
    print(
        f"FIGURE chain {chain.tokens_per_step:.3f}, gaps {first_difference_gaps(chain, reference)}"
    )
    assert run.counts["graph_replays"] >= run.counts["tree_steps"] - run.counts["mixed_steps"] > 0
    assert run.counts["compiled_after_boot"] == []
    assert run.tokens_per_step >= 1.4 * chain.tokens_per_step
    assert all(gap <= NEAR_TIE for gap in gaps)
