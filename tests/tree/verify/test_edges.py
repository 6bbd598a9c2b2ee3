"""Small triggers that have broken other implementations of trees."""

import json

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import assert_same_logprobs, engine, greedy, random_prompts, runner_of
from tests.models import VOCABULARY
from tests.probe import trees_of
from tests.tree.traffic import SCHEMA

pytestmark = pytest.mark.emulated

BLOCK, LIMIT = 16, 64


@pytest.fixture(scope="module")
def engines(models):
    common = {
        "tokenizer": models.json_tokenizer,
        "max_model_len": LIMIT,
        "block_size": BLOCK,
        "logprobs_mode": "processed_logprobs",
    }
    settings = {"tree": "best-first", "nodes": 2 * BLOCK + 3}
    with (
        engine(models.dense, **common) as plain,
        engine(models.dense, models.dflash, None, settings, **common) as tree,
    ):
        yield tree, plain


def unchanged(engines, prompts, params):
    run, expected = (each.generate(prompts, params) for each in engines)
    assert_same_logprobs(run, expected)
    return run


def scheduler_of(started):
    return started.llm.llm_engine.engine_core.engine_core.scheduler


def test_two_trees_over_three_kv_blocks_each_give_the_right_bonus_and_leak_nothing(engines):
    run = unchanged(engines, random_prompts(BLOCK - 1, BLOCK), greedy(8, logprobs=1))
    assert run.counts["side_branches"] >= 2
    assert scheduler_of(engines[0]).kv_cache_manager.usage == 0


def test_a_json_schema_holds_beside_a_branching_tree(engines):
    grammar = StructuredOutputsParams(json=SCHEMA)
    forced = SamplingParams(seed=1, max_tokens=30, logprobs=0, structured_outputs=grammar)
    run = unchanged(engines, random_prompts(4, 5), [forced, greedy(12, logprobs=0)])
    assert 4 <= len(json.loads(run.outputs[0].text)["a"]) <= 8
    assert run.counts["side_branches"] > 0


def test_a_token_that_comes_twice_in_one_accepted_path_is_penalised_twice(engines, monkeypatch):
    builder = trees_of(runner_of(engines[0])).step.builder

    def repeat_behind_a_wrong_sibling(batch, *others):
        idx_mapping = batch.idx_mapping
        builder.trees.parents[idx_mapping, :5] = torch.tensor([0, 0, 0, 2, 3]).int()
        drafts = idx_mapping.new_full((len(idx_mapping), builder.shape.nodes), -1)
        drafts[:, :4] = torch.tensor([1, 2, 2, 2])
        return drafts

    monkeypatch.setattr(builder, "build", repeat_behind_a_wrong_sibling)
    params = greedy(9, logprobs=VOCABULARY, logit_bias={2: 20}, frequency_penalty=0.5)
    assert unchanged(engines, random_prompts(3), params).tokens_per_step == 4


def test_a_prefix_cache_hit_leaves_the_shared_blocks_as_they_were(engines):
    (prompt,), tree = random_prompts(2 * BLOCK + 1, seed=5), engines[0]
    unchanged(engines, [prompt], greedy(1, logprobs=1))
    pool = scheduler_of(tree).kv_cache_manager.block_pool
    shared = [block.block_id for block in pool.blocks if block.block_hash is not None]
    layers = runner_of(tree).compilation_config.static_forward_context.values()
    before = [layer.kv_cache[shared] for layer in layers]

    whole_blocks = {"prompt_token_ids": prompt["prompt_token_ids"][:-1]}
    run = unchanged(engines, [prompt, whole_blocks, prompt], greedy(6, logprobs=1))
    assert run.counts["prefix_cache_hits"] >= 3 * BLOCK
    assert all(map(torch.equal, before, (layer.kv_cache[shared] for layer in layers)))


@pytest.mark.parametrize("room", [2, 3, 9])
def test_a_request_that_holds_drafts_resumes_just_under_max_model_len(engines, room):
    tree, plain = engines
    (prompt,), params = random_prompts(LIMIT - room, seed=room), greedy(None)
    core, preemptions = tree.llm.llm_engine, tree.counters()["preemptions"]
    core.add_request("resumed", prompt, params)
    results = core.step()
    core.reset_prefix_cache(reset_running_requests=True)
    while core.has_unfinished_requests():
        results += core.step()
    assert [list(results[-1].outputs[0].token_ids)] == plain.generate([prompt], params).tokens
    assert tree.counters()["preemptions"] == preemptions + 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_of_nan_gives_a_token_of_the_vocabulary(engines, monkeypatch, temperature):
    state = runner_of(engines[0]).model_state
    compute = state.compute_sample_logits

    def with_nan_in_the_first_root(hidden_states):
        logits = compute(hidden_states)
        return logits.index_fill(0, torch.tensor(0), torch.nan) if len(logits) > 2 else logits

    monkeypatch.setattr(state, "compute_sample_logits", with_nan_in_the_first_root)
    params = SamplingParams(temperature=temperature, max_tokens=4, ignore_eos=True)
    run = engines[0].generate(random_prompts(3), params)
    assert set(run.tokens[0]) <= set(range(VOCABULARY)) and run.counts["tree_steps"] > 0
