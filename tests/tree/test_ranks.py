"""Tensor-parallel ranks verify the same trees, although their drafters' scores differ."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree.sizing.budget import Budget
from tests.engines import assert_same_logprobs, engine, greedy
from tests.tree.unchanged import PROMPTS

pytestmark = pytest.mark.emulated

GRAMMAR = StructuredOutputsParams(regex="([a-d][c-g]){9}")


@pytest.mark.parametrize("settings", [{"tree": "best-first"}, {"tree": "star", "width": 4}])
def test_the_answers_are_those_without_speculation(models, forked_ranks, monkeypatch, settings):
    monkeypatch.setattr(Budget, "choose", lambda *unused: 7)
    params = [greedy(12, logprobs=2, structured_outputs=GRAMMAR), greedy(12, logprobs=2)]
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, params)
    with engine(models.dense, models.dflash, None, settings, tensor_parallel_size=2) as tree:
        tree.llm.collective_rpc("add_drift")
        run = tree.generate(PROMPTS, params)
    assert_same_logprobs(run, expected)
    assert [rank["side_branch_requests"] for rank in run.ranks] == [{"0", "1"}] * 2
    first, second = (rank["ragged_steps"] for rank in run.ranks)
    assert first == second and (first > 0) == (settings["tree"] == "best-first")
