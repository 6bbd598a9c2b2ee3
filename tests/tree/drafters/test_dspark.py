"""DSpark, DSpine and EAGLE-1 under best-first trees, and what the first two need of a config."""

import json
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs, SamplingParams

from graft.launch.drafter import speculative_config
from scripts.lib.shapes import write_config
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
    with_settings,
)

pytestmark = pytest.mark.emulated

DEPTH = 3
PROMPTS = random_prompts(3, 20)
PARAMS = [
    greedy(12, logprobs=2),
    SamplingParams(seed=1, max_tokens=12, logprobs=2, ignore_eos=True),
]


@pytest.mark.parametrize(
    "drafter", ["dspark", *map(thorough, ["pruned_dspark", "dspine", "original_dspine", "eagle1"])]
)
def test_greedy_and_seeded_output_is_that_without_speculation(models, drafter):
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, drafter, {"tree": "best-first", "nodes": 14}, None) as tree:
        run = tree.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] >= 3


@pytest.mark.parametrize("drafter", ["dspark", "pruned_dspark"])
def test_each_list_is_the_markov_heads_after_the_token_that_leads_to_it(models, drafter):
    def expected(state, parent):
        logits = model.compute_draft_logits(state[None])[0]
        kept = logits.topk(speculator._draft_topk or len(logits)).indices
        logits = (logits + model.markov_bias(model.markov_embed(parent[None]))[0])[kept]
        best = logits.log_softmax(-1).topk(speculator.choices.tokens.shape[-1])
        return model.map_draft_to_target(kept[best.indices]), best.values

    def checked(requests, states):
        sample(requests, states)
        (tokens, scores), follows = speculator.choices, speculator.follows
        for request, above, rank in (follows[:requests] >= 0).nonzero().tolist():
            below = follows[request, above, rank]
            state = states[speculator.sample_indices[request * DEPTH + above % DEPTH + 1]]
            wanted = expected(state, tokens[request, above, rank])
            torch.testing.assert_close((tokens[request, below], scores[request, below]), wanted)
            continued.add(above)

    settings, continued = {"tree": "best-first", "nodes": 6, "scores": "drafter"}, set()
    with engine_with(models, drafter, settings, DEPTH) as tree:
        speculator = tree.llm.llm_engine.model_executor.driver_worker.model_runner.speculator
        model, sample = speculator.model, speculator._sample_sequential
        speculator._sample_sequential = checked
        if model.draft_id_to_target_id is not None:
            model.draft_id_to_target_id[2:] = 2
        tree.generate(PROMPTS, greedy(4))
    assert len(continued) == 4 * (DEPTH - 1)  # the side branches' lists too


def configure(models, drafter, depth=None, **settings):
    chain = speculative_config(models.dense, drafter, depth)
    with with_settings(**settings):
        return EngineArgs(models.dense, speculative_config=chain).create_engine_config()


@pytest.mark.parametrize(("depth", "nodes"), [(2, 8), (None, 2)])
def test_dspine_is_refused_at_another_depth_than_its_own(models, depth, nodes):
    with pytest.raises(ValueError, match="drafts 3 tokens, and no other number"):
        configure(models, models.dspine, depth, tree="star", nodes=nodes)


def test_another_dspark_architecture_is_refused(models, tmp_path):
    config = json.loads(Path(models.dspark, "config.json").read_text())
    other = write_config(tmp_path / "other", config | {"architectures": ["K3DSparkModel"]})
    with pytest.raises(ValueError, match="the DSpark drafter K3DSparkModel"):
        configure(models, other, tree="star")
