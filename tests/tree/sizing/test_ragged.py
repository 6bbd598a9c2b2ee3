"""Unequal trees on a trained pair, and the drafter's logits for only the depths in reach."""

from unittest import mock

import pytest
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree.adapters.grammar.masker import TreeMasker
from graft.experimental.tree.sizing.budget import Budget
from tests.engines import engine, engine_with, greedy, load_pair, random_prompts
from tests.probe import trees_of
from tests.tree.traffic import WITHOUT_A, constrained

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
            trees_of(runner).end_warm_up()
            logits.reset_mock()
            runs[name] = tree.generate(prompts[:6], greedy(16))
            assert runs[name].tokens == [each[:16] for each in expected["greedy_token_ids"][:6]]
            return len(logits.call_args_list[0].args[0]) / 6

        assert generate("ragged") == 15
        monkeypatch.setattr("graft.experimental.tree.sizing.sizer._ROOM", 1)
        assert generate("equal") == 15
        speculator.most_in_graph = 0
        assert generate("shallow") == 4

    assert runs["ragged"].counts["ragged_steps"] > 0 == runs["equal"].counts["ragged_steps"]
    assert runs["ragged"].verified_per_step == pytest.approx(3, abs=0.25)
    assert runs["ragged"].tokens_per_step > 0.95 * runs["equal"].tokens_per_step
    assert runs["shallow"].tokens_per_step == runs["equal"].tokens_per_step


def test_a_grammar_masks_only_the_nodes_that_got_a_row(models, monkeypatch):
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    masked, build = [], TreeMasker.grammar_bitmask

    def count_nodes(masker, requests, names, drafts):
        nodes = [token for name in names for token in drafts.get(name, [])]
        masked.append((len(nodes), sum(token >= 0 for token in nodes)))
        return build(masker, requests, names, drafts)

    monkeypatch.setattr(TreeMasker, "grammar_bitmask", count_nodes)
    params = [greedy(8, structured_outputs=StructuredOutputsParams(**WITHOUT_A)) for _ in range(3)]
    settings = {"tree": "best-first", "max_nodes": 15}
    with engine_with(models, "dflash", settings, **constrained(models)) as tree:
        assert tree.generate(random_prompts(3, 9, 20), params).counts["ragged_steps"] > 0
    assert {live for offered, live in masked if offered == 3 * 15} == {3 * 3}
