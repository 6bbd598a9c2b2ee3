"""The drafter is skipped while the lookup carries every request."""

from unittest import mock

import pytest
from vllm import SamplingParams

from graft.experimental.tree.adapters.drafters.speculator import TreeSpeculator
from graft.experimental.tree.sizing import copies
from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.sizing.copies import Copies
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    random_prompts,
    thorough,
)


def test_a_copy_is_sure_after_four_steps_past_the_drafters_reach_and_until_one_falls_short():
    seen = Copies(15)
    for _ in range(4):
        assert not seen.are_sure(["a"])
        seen.see({"a": 17, "b": 16})
    assert seen.are_sure(["a"])
    assert not seen.are_sure(["a", "b"]) and not seen.are_sure(["a", "new"])
    seen.see({"a": 16})
    seen.see({"a": 32})
    assert not seen.are_sure(["a"])


@pytest.mark.emulated
@pytest.mark.parametrize("drafter", ["dflash", *map(thorough, ("eagle3", "standalone"))])
def test_a_copy_goes_on_without_the_drafter_and_the_answers_stay(models, monkeypatch, drafter):
    prompts = random_prompts(9, 20)
    params = [
        SamplingParams(temperature=0, max_tokens=100, allowed_token_ids=[7], logprobs=2),
        SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2),
    ]
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 7)
    monkeypatch.setattr(copies, "_LEAST_DRAFTS", 1)
    own = TreeSpeculator.no_candidates
    with (
        engine_with(models, drafter, {"tree": "best-first"}, 3, max_num_seqs=1) as tree,
        mock.patch.object(TreeSpeculator, "no_candidates", autospec=True, side_effect=own) as skip,
    ):
        copy = tree.generate(prompts[:1], params[:1])
        skipped = skip.call_count
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert skipped >= 3 and copy.tokens_per_step > 5
    assert skip.call_count <= 2 * skipped + 2  # the second request has its drafter
