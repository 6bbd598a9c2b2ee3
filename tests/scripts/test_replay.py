"""A replayed log takes the place of the drafter's drafts, in a chain and in a tree."""

import json

import pytest

from graft.experimental.tree.sizing.budget import Budget
from scripts.bench.engines.drafts import change_drafts
from scripts.bench.engines.replay import ReplayedDrafts
from tests.engines import engine_with, greedy, random_prompts, runner_of
from tests.models import VOCABULARY

pytestmark = pytest.mark.emulated

DEPTH = 3


@pytest.mark.parametrize("settings", [{"trunc": 0}, {"tree": "best-first", "max_nodes": DEPTH}])
def test_the_target_verifies_the_logs_drafts(models, tmp_path, monkeypatch, settings):
    step = {"kind": "step", "cut": False, "sampled": 3, "features": [0.0] * DEPTH}
    fit = {"kind": "estimator", "slope": 1.0, "intercepts": [0.0] * DEPTH}
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, [step, fit])))
    monkeypatch.setattr(Budget, "choose", lambda *unused: DEPTH)
    verified = []

    def see(batch, drafts):
        if batch.num_draft_tokens:
            verified.append(batch.input_ids[: DEPTH + 1].tolist())
        return drafts

    with engine_with(models, "dflash", settings, DEPTH, models.moe) as started:
        runner = runner_of(started)
        change_drafts(runner, ReplayedDrafts(runner, log))
        change_drafts(runner, see)
        started.generate(random_prompts(3), greedy(5))
    offsets = {tuple((token - root) % VOCABULARY for token in rest) for root, *rest in verified}
    assert offsets == {(1, 2, (3 + VOCABULARY // 2) % VOCABULARY)}
