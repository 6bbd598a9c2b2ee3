"""Unequal trees on a trained pair, and the drafter's logits for only the depths in reach."""

from unittest import mock

import pytest

from graft.experimental.tree.sizing.budget import Budget
from tests.engines import engine, greedy, load_pair

pytestmark = pytest.mark.emulated


def test_the_same_rows_are_shared_out_and_no_depth_in_reach_is_lost(pairs, monkeypatch):
    target, drafter, prompts, expected = load_pair(pairs, "dense")
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    with engine(target, drafter, settings={"tree": "best-first", "max_nodes": 15}) as tree:
        runner = tree.llm.llm_engine.model_executor.driver_worker.model_runner
        speculator, runs = runner.speculator, {}
        logits = mock.Mock(wraps=speculator.compute_draft_logits)
        monkeypatch.setattr(speculator, "compute_draft_logits", logits)

        def generate(name):
            speculator.reset_state()
            logits.reset_mock()
            runs[name] = tree.generate(prompts[:6], greedy(16))
            assert runs[name].tokens == [each[:16] for each in expected["greedy_token_ids"][:6]]
            return len(logits.call_args_list[0].args[0]) / 6

        assert generate("ragged") == 15
        monkeypatch.setattr("graft.experimental.tree.sizing._ROOM", 1)
        assert generate("equal") == 15
        speculator.most_in_graph = 0
        assert generate("shallow") == 4

    assert runs["ragged"].counts["ragged_steps"] > 0 == runs["equal"].counts["ragged_steps"]
    assert runs["ragged"].verified_per_step == pytest.approx(3, abs=0.25)
    assert runs["ragged"].tokens_per_step > 0.95 * runs["equal"].tokens_per_step
    assert runs["shallow"].tokens_per_step == runs["equal"].tokens_per_step
