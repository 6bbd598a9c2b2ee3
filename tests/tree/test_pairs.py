"""Trained pairs, against the results of a reference implementation in their expected.json."""

import itertools

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from scripts.make_pairs.reference import BUILDERS, NEW_TOKENS, expected_results
from tests.engines import (
    NEAR_TIE,
    control,
    engine,
    first_difference_gaps,
    greedy,
    load_pair,
    thorough,
)

SHORT, WHOLE = (3, 48), (None, NEW_TOKENS)  # prompts, and tokens for each


def best_first(nodes):
    return {"tree": "best-first", "nodes": nodes, "scores": "drafter"}


def stream(started, prompts, length):
    """For each prompt, the tokens that each step delivered."""
    core, steps = started.llm.llm_engine, [[] for _ in prompts]
    params = greedy(length, output_kind=RequestOutputKind.DELTA)
    for index, prompt in enumerate(prompts):
        core.add_request(str(index), prompt, params)
    while core.has_unfinished_requests():
        for result in core.step():
            steps[int(result.request_id)].append(list(result.outputs[0].token_ids))
    return steps


def expected_stream(expected, builder, count, length):
    """The prefill delivers one token, and nothing is delivered past a request's end."""
    streams = []
    for tokens, gains in zip(
        expected["greedy_token_ids"], expected[builder]["tokens_each_step"], strict=True
    ):
        bounds = itertools.pairwise(itertools.accumulate([0, 1, *gains]))
        streams.append([tokens[:length][start:end] for start, end in bounds if start < length])
    return streams[:count]


def assert_steps_match(pairs, name, nodes, count, length):
    target, drafter, prompts, expected = load_pair(pairs, name)
    with engine(target, drafter, settings=best_first(nodes)) as tree:
        steps = stream(tree, prompts[:count], length)
        [counts] = tree.llm.collective_rpc("take_counts")
    assert steps == expected_stream(expected, f"best-first-{nodes}", count, length)
    assert counts["side_branches"] > len(steps)
    chain = expected_stream(expected, "chain-15", count, length)
    assert sum(map(len, steps)) < 0.9 * sum(map(len, chain))


@pytest.mark.emulated
def test_the_first_steps_match_the_reference(pairs):
    assert_steps_match(pairs, "dense", 15, *SHORT)


@pytest.mark.emulated
def test_the_first_steps_match_the_reference_of_the_given_pair(given_pairs):
    assert_steps_match(given_pairs, "dense", 15, *SHORT)


@pytest.mark.emulated
def test_the_chain_setting_verifies_the_drafters_plain_chain_until_it_ends(pairs, tmp_path):
    target, drafter, prompts, expected = load_pair(pairs, "dense")
    path, sampled = tmp_path / "control", SamplingParams(seed=1, max_tokens=8)
    with engine(target, drafter, settings={"tree": "best-first", "control": path}) as tree:
        speculator = tree.llm.llm_engine.model_executor.driver_worker.model_runner.speculator
        control(path, "chain")
        assert stream(tree, prompts[:2], 24) == expected_stream(expected, "chain-15", 2, 24)
        chain = tree.generate(prompts[:1], sampled)
        assert (chain.counts["sizes"], chain.counts["side_branches"]) == ({15}, 0)
        assert not speculator.temperatures.any()  # stock drafts without the target's noise
        control(path, "nodes 15")
        run = tree.generate(prompts[:2], [sampled, greedy(12)])
        assert speculator.temperatures.any()
    assert run.tokens[0] == chain.tokens[0] and run.counts["side_branches"] > 0


@pytest.mark.emulated
@pytest.mark.thorough
@pytest.mark.parametrize("nodes", [15, 31, 63])
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_every_step_matches_the_reference(pairs, name, nodes):
    assert_steps_match(pairs, name, nodes, *WHOLE)


@pytest.mark.emulated
@pytest.mark.parametrize("count", [1, thorough(None)], ids=["first", "all"])
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_the_torch_reference_gives_the_expected_results(pairs, name, count):
    *_, prompts, expected = load_pair(pairs, name)
    results = expected_results(pairs / name, prompts[:count])
    assert results["greedy_token_ids"] == expected["greedy_token_ids"][:count]
    for builder in BUILDERS:
        assert results[builder]["tokens_each_step"] == expected[builder]["tokens_each_step"][:count]


@pytest.mark.emulated
@pytest.mark.parametrize("name", [thorough("dense"), "moe"])
def test_seeded_sampling_equals_no_speculation(pairs, name):
    target, drafter, prompts, _ = load_pair(pairs, name)
    prompts = prompts[:6]
    params = [
        SamplingParams(temperature=(1.0, 0.7)[seed % 2], seed=seed, max_tokens=12, ignore_eos=True)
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
        run = tree.generate(prompts, greedy(NEW_TOKENS))
    print(f"FIGURE tuned: {run.tokens_per_step:.3f}")
    assert run.tokens == expected["greedy_token_ids"]
    assert run.tokens_per_step >= 1.25 * expected["best-first-63"]["tokens_per_step"]


@pytest.mark.gpu
def test_63_nodes_gain_on_the_chain_and_differ_only_at_near_ties(pairs):
    target, drafter, prompts, expected = load_pair(pairs, "dense")
    with engine(target) as plain:
        reference = plain.generate(prompts, greedy(NEW_TOKENS, logprobs=10))
    with engine(target, drafter) as stock:
        chain = stock.generate(prompts, greedy(NEW_TOKENS))
    with engine(target, drafter, settings=best_first(63)) as tree:
        run = tree.generate(prompts, greedy(NEW_TOKENS))

    gaps = first_difference_gaps(run, reference)
    print(f"FIGURE tree {run.tokens_per_step:.3f}, gaps {gaps}")
    print(
        f"FIGURE chain {chain.tokens_per_step:.3f}, gaps {first_difference_gaps(chain, reference)}"
    )
    assert run.counts["graph_replays"] >= run.counts["tree_steps"] - run.counts["mixed_steps"] > 0
    assert run.counts["compiled_after_boot"] == []
    # In bfloat16 some outputs go another way, where drafts can be easier or harder.
    gain = expected["best-first-63"]["tokens_per_step"] / expected["chain-15"]["tokens_per_step"]
    assert run.tokens_per_step / chain.tokens_per_step - 1 >= 0.7 * (gain - 1) > 0
    assert all(gap <= NEAR_TIE for gap in gaps)
