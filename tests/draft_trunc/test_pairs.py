"""Truncation on the trained MoE pair."""

import itertools

import pytest

from scripts.make_pairs.reference import NEW_TOKENS
from tests.engines import NEAR_TIE, control, engine, first_difference_gaps, greedy, load_pair

CUTS = ["off", "tau 0.3", "live 4"]
TREE = {"tree": "best-first", "nodes": 15}


def uncut_tokens_per_step(expected, tree, count, length):
    """Of the reference, for the first `length` tokens of the first `count` prompts."""
    gains = expected["best-first-15" if tree else "chain-15"]["tokens_each_step"][:count]
    steps = sum(done < length for each in gains for done in itertools.accumulate([1, *each]))
    return count * (length - 1) / steps


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("count", "length"),
    [
        pytest.param(3, 16, id="short"),
        pytest.param(None, NEW_TOKENS, id="whole", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize(("tree", "cuts"), [({}, CUTS), (TREE, ["tau 0.1"])], ids=["chain", "tree"])
def test_tokens_equal_the_reference_in_every_mode(pairs, tmp_path, tree, cuts, count, length):
    target, drafter, prompts, expected = load_pair(pairs, "moe")
    prompts = prompts[:count]
    uncut = uncut_tokens_per_step(expected, tree, len(prompts), length)
    settings = {"trunc": 0.3, "control": tmp_path / "control"} | tree
    with engine(target, drafter, settings=settings) as moe:
        for cut in cuts:
            control(tmp_path / "control", cut)
            run = moe.generate(prompts, greedy(length))
            print(f"FIGURE {cut}: {run.tokens_per_step:.3f}, uncut {uncut:.3f}")
            assert run.tokens == [each[:length] for each in expected["greedy_token_ids"][:count]]
            assert (run.verified_per_step == 15) == (cut == "off")
            if cut == "off":
                assert run.tokens_per_step == pytest.approx(uncut)
            assert run.tokens_per_step - 1 > (uncut - 1) / 2


@pytest.mark.gpu
@pytest.mark.parametrize("tree", [{}, TREE], ids=["chain", "tree"])
def test_cuts_change_inside_the_same_graphs_and_differ_only_at_near_ties(pairs, tmp_path, tree):
    target, drafter, prompts, expected = load_pair(pairs, "moe")
    uncut = uncut_tokens_per_step(expected, tree, len(prompts), NEW_TOKENS)
    with engine(target, moe_backend="triton", enforce_eager=True) as plain:
        reference = plain.generate(prompts, greedy(NEW_TOKENS, logprobs=10))
    settings = {"trunc": 0.3, "control": tmp_path / "control"} | tree
    with engine(target, drafter, settings=settings, moe_backend="triton") as moe:
        for cut in [*CUTS, "live 0"]:
            control(tmp_path / "control", cut)
            run = moe.generate(prompts, greedy(NEW_TOKENS))
            gaps = first_difference_gaps(run, reference)
            print(f"FIGURE {cut}: {run.tokens_per_step:.2f} of {run.verified_per_step:.1f}, {gaps}")
            assert all(gap <= NEAR_TIE for gap in gaps)
            assert (run.verified_per_step == 15) == (cut == "off")
            assert run.counts["graph_replays"] > 0 and run.counts["compiled_after_boot"] == []
            if cut == "off":
                assert run.tokens_per_step - 1 > (uncut - 1) / 2
        control(tmp_path / "control", "tau auto")  # which may rightly keep every draft
        run = moe.generate(prompts, greedy(NEW_TOKENS))
        assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, reference))
        assert run.counts["graph_replays"] > 0 and run.counts["compiled_after_boot"] == []
