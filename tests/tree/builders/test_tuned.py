"""Tuned scores and automatic sizes in the engine."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams

from graft.cli import main
from graft.experimental.tree.adapters import timer
from tests.engines import assert_same_logprobs, budget_of, control, engine, greedy, random_prompts

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 21)


def unspeculated(models, prompts, params):
    with engine(models.dense) as plain:
        return plain.generate(prompts, params)


def test_with_no_drafter_the_requests_own_text_makes_a_tree(models):
    params = [greedy(24, logprobs=1), SamplingParams(seed=1, logprobs=1, ignore_eos=True)]
    prompts = random_prompts(40, 60)
    expected = unspeculated(models, prompts, params)
    settings = {"tree": "best-first", "nodes": 15}
    with engine(models.dense, settings=settings) as tree:
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.tokens_per_step > 1.4 and run.counts["side_branches"] > 0


@pytest.mark.parametrize("builder", ["star", "best-first"])
def test_a_drafter_that_equals_the_target_foresees_every_sampled_token(models, builder):
    params = [SamplingParams(seed=1, temperature=t, max_tokens=9, ignore_eos=True) for t in (1, 2)]
    settings = {"tree": builder, "nodes": 3 if builder == "star" else 31}
    with engine(models.dense, models.dense, 3, settings) as tree:
        run = tree.generate(PROMPTS, params)
    assert run.tokens_per_step >= (4 if builder == "star" else 3.5)


def test_the_control_file_pins_and_caps_the_nodes_and_the_output_stays(models, tmp_path, capsys):
    path, params = tmp_path / "control", greedy(5, logprobs=1)
    expected = unspeculated(models, PROMPTS, params)
    settings = {"tree": "best-first", "max_nodes": 20, "control": path}
    with engine(models.dense, models.dflash, settings=settings) as tree:
        budget = budget_of(tree)
        budget.observe = lambda *step: None  # by the emulator's times, auto may choose 0
        for words, sizes in [
            ("nodes 7", {7}),
            ("nodes 0", set()),
            ("nodes 20", {20}),
            ("nodes auto max_nodes 4", {1, 3, 4}),  # a mean of 1 or 3 has room for 4
        ]:
            control(path, words)
            run = tree.generate(PROMPTS, params)
            assert_same_logprobs(run, expected)
            assert run.counts["sizes"] <= sizes and bool(run.counts["sizes"]) == bool(sizes)
        assert main(["ctl", "--control", str(path), "nodes", "2"]) == 1
    assert "nodes must be auto or one of 0, 1, 3." in capsys.readouterr().err


def test_auto_measures_its_steps_and_changes_size_with_the_output_unchanged(models, monkeypatch):
    # A clock by which all steps take as long.
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=itertools.count(1).__next__))

    def counted(name):
        return REGISTRY.get_sample_value(f"graft:{name}_total") or 0

    params, before = greedy(80, logprobs=1), counted("plain_step_seconds")
    expected = unspeculated(models, PROMPTS[:1], params)
    with engine(models.dense, models.dflash, 1, {"tree": "star", "max_nodes": 3}) as tree:
        budget = budget_of(tree)
        with mock.patch.object(budget.costs, "_learn", wraps=budget.costs._learn) as windows:
            run = tree.generate(PROMPTS[:1], params)
    assert_same_logprobs(run, expected)
    assert run.counts["sizes"] == {1, 3}
    assert budget.costs.unit and windows.call_count >= 5 and budget.payoff.seconds > 0
    assert 0 < counted("plain_step_seconds") - before <= budget.payoff.plain_seconds + 1e-6
    past_the_end = (
        sum(band.totals[1] for band in budget.gains.bands) - run.counts["accepted_tokens"]
    )
    assert past_the_end in (0, 1) and run.counts["accepted_tokens"] > 0
