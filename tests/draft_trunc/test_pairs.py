"""Truncation on the trained MoE pair."""

import pytest

from tests.engines import NEAR_TIE, control, engine, first_difference_gaps, greedy, load_pair

CUTS = ["off", "tau 0.3", "live 4"]
TREE = {"tree": "best-first", "nodes": 15}


@pytest.mark.emulated
@pytest.mark.thorough
@pytest.mark.parametrize(("tree", "cuts"), [({}, CUTS), (TREE, ["tau 0.1"])], ids=["chain", "tree"])
def test_tokens_equal_the_reference_in_every_mode(pairs, tmp_path, tree, cuts):
    target, drafter, prompts, expected = load_pair(pairs, "moe")
    settings = {"trunc": 0.3, "control": tmp_path / "control"} | tree
    with engine(target, drafter, settings=settings) as moe:
        for cut in cuts:
            control(tmp_path / "control", cut)
            run = moe.generate(prompts, greedy(96))
            assert run.tokens == expected["greedy_token_ids"]
            assert (run.verified_per_step == 15) == (cut == "off")
            assert run.tokens_per_step > 2


@pytest.mark.gpu
@pytest.mark.parametrize("tree", [{}, TREE], ids=["chain", "tree"])
def test_cuts_change_inside_the_same_graphs_and_differ_only_at_near_ties(pairs, tmp_path, tree):
    target, drafter, prompts, _ = load_pair(pairs, "moe")
    with engine(target, moe_backend="triton", enforce_eager=True) as plain:
        reference = plain.generate(prompts, greedy(96, logprobs=5))
    settings = {"trunc": 0.3, "control": tmp_path / "control"} | tree
    with engine(target, drafter, settings=settings, moe_backend="triton") as moe:
        for cut in [*CUTS, "live 0"]:
            control(tmp_path / "control", cut)
            run = moe.generate(prompts, greedy(96))
            gaps = first_difference_gaps(run, reference)
            print(f"FIGURE {cut}: {run.tokens_per_step:.2f} of {run.verified_per_step:.1f}, {gaps}")
            assert all(gap <= NEAR_TIE for gap in gaps)
            assert (run.verified_per_step == 15) == (cut == "off")
            assert run.counts["graph_replays"] > 0 and run.counts["compiled_after_boot"] == []
