"""Trees on models with recurrent layers, against no speculation. Exact, in float32."""

import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.config import CUDAGraphMode

from graft.errors import GraftError
from graft.experimental.tree.adapters.layers.recurrent import kind
from graft.experimental.tree.sizing.budget import Budget
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.replays import replayed_graphs
from tests.tree.unchanged import BEST_FIRST, PROMPTS, assert_greedy_in_transformers, run_unchanged

pytestmark = pytest.mark.emulated

WITH_REPEATS = random_prompts(3, 90)  # for the lookup to find
PARAMS = [
    greedy(24, logprobs=2),
    SamplingParams(seed=1, max_tokens=24, logprobs=2, ignore_eos=True),
]
FAMILIES = (
    *("qwen3_5_with_mtp", "qwen3_next", "nemotron_h", "granite4", "lfm2"),
    *map(thorough, ("qwen3_5_moe", "olmo_hybrid", "falcon_h1", "mamba2")),
)


@pytest.fixture
def commits(monkeypatch):
    monkeypatch.setattr(kind, "commit", mock.Mock(wraps=kind.commit))
    return kind.commit


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_those_without_speculation_and_in_transformers(models, commits, family):
    target = getattr(models, family)
    run = run_unchanged(target, models.standalone, BEST_FIRST)
    assert commits.call_count >= run.counts["tree_steps"] > 0
    assert_greedy_in_transformers(target, run)


def unspeculated(model, prompts, params):
    with engine(model, enable_prefix_caching=False) as plain:
        return plain.generate(prompts, params)


@pytest.fixture(scope="module")
def expected(models):
    return unspeculated(models.qwen3_5_with_mtp, WITH_REPEATS, PARAMS)


@pytest.mark.parametrize(
    ("drafter", "settings", "arguments"),
    [
        ("qwen3_5_with_mtp", {"tree": "star", "width": 4}, {"enable_prefix_caching": False}),
        ("qwen3_5_with_mtp", {"tree": "branches", "width": 3}, {}),
        ("dflash", {"tree": "best-first", "nodes": 70}, {}),
        (None, {"tree": "best-first", "nodes": 15}, {}),
    ],
    ids=["mtp", "branches", "dflash", "lookup"],
)
def test_each_drafter_gives_the_same_samples(models, expected, drafter, settings, arguments):
    with engine_with(models, drafter, settings, 4, models.qwen3_5_with_mtp, **arguments) as tree:
        run = tree.generate(WITH_REPEATS, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0


@pytest.mark.thorough
def test_qwen3_5_in_its_published_form_with_its_own_head(models):
    with engine(models.seeing_with_mtp, language_model_only=True) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, "seeing_with_mtp", BEST_FIRST, language_model_only=True) as tree:
        run = tree.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0


def test_the_prefix_cache_gets_the_state_at_a_block_end_that_a_path_crossed(models):
    settings = {"tree": "best-first", "nodes": 15}
    with engine(models.qwen3_5_with_mtp, models.standalone, 4, settings) as tree:
        block = tree.llm.llm_engine.vllm_config.cache_config.block_size
        prompts = random_prompts(*range(block - 5, block - 1))
        answers = tree.generate(prompts, greedy(10)).tokens
        turns = [
            {"prompt_token_ids": prompt["prompt_token_ids"] + answer}
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        run = tree.generate(turns, greedy(2, logprobs=2))
    assert run.counts["prefix_cache_hits"] >= len(prompts) * block
    assert_same_logprobs(run, unspeculated(models.qwen3_5_with_mtp, turns, greedy(2, logprobs=2)))


def test_a_request_holds_one_state_where_a_chain_holds_one_for_each_draft(models):
    def blocks_in_use(settings):
        setup = (models.qwen3_5_with_mtp, models.standalone, 4, settings)
        with engine(*setup, enable_prefix_caching=False) as started:
            core = started.llm.llm_engine
            core.add_request("0", PROMPTS[0], greedy(8))
            core.step()
            cache = core.engine_core.engine_core.scheduler.kv_cache_manager
            (name,) = cache.coordinator.single_type_managers[0].req_to_blocks
            return sorted(map(len, cache.get_block_ids(name)))

    assert max(blocks_in_use({"tree": "best-first", "nodes": 15})) <= 2
    assert max(blocks_in_use(None)) == 5


@pytest.mark.parametrize("family", ["qwen3_5_with_mtp", thorough("nemotron_h"), thorough("lfm2")])
def test_two_tensor_parallel_ranks(models, forked_ranks, family):
    target = getattr(models, family)
    run = run_unchanged(target, models.standalone, BEST_FIRST, tensor_parallel_size=2)
    assert all(rank["side_branches"] for rank in run.ranks)


@pytest.mark.parametrize(
    "arguments", [{}, {"enable_prefix_caching": False, "kv_cache_dtype": "fp8"}], ids=["own", "fp8"]
)
def test_a_block_holds_a_short_convolutions_window_with_the_largest_tree(models, arguments):
    with engine_with(models, None, {"tree": "best-first"}, target=models.lfm2, **arguments) as tree:
        assert len(tree.generate(WITH_REPEATS[:1], greedy(3)).tokens[0]) == 3


def test_a_step_in_which_a_long_prompt_would_wait_for_ever_is_refused(models):
    settings, options = {"tree": "best-first", "nodes": 15}, {"max_num_batched_tokens": 64}
    start = engine(models.lfm2, models.standalone, 4, settings, **options)
    with pytest.raises(GraftError, match="--max-num-batched-tokens to at least 65"), start:
        pass


@pytest.mark.parametrize("in_graphs", [False, True])
@pytest.mark.parametrize("family", ["lfm2", thorough("nemotron_h")])
def test_a_prefill_beside_a_tree_leaves_its_checkpoint_for_the_prefix_cache(
    models, family, in_graphs
):
    target, settings = getattr(models, family), {"tree": "best-first", "nodes": 15}
    graphs = replayed_graphs(CUDAGraphMode.FULL) if in_graphs else nullcontext()
    with graphs, engine(target, models.standalone, 4, settings, max_num_seqs=2) as tree:
        core = tree.llm.llm_engine
        block = core.vllm_config.cache_config.block_size
        prompts, params = random_prompts(2 * block + 2), greedy(3, logprobs=2)
        core.add_request("running", PROMPTS[0], greedy(40))
        core.step(), core.step()
        core.add_request("first", prompts[0], params)
        while core.has_unfinished_requests():
            core.step()
        run = tree.generate(prompts, params)
    assert run.counts["mixed_steps"] > 0 and run.counts["prefix_cache_hits"] >= block
    assert run.counts["mixed_replays"] == run.counts["mixed_steps"] * in_graphs
    assert_same_logprobs(run, unspeculated(target, prompts, params))


@pytest.mark.parametrize(
    "family",
    ["seeing_with_mtp", *map(thorough, ("qwen3_next", "olmo_hybrid", "falcon_h1", "mamba2"))],
)
def test_by_default_every_step_replays_a_whole_graph(models, monkeypatch, family):
    target, sizes = getattr(models, family), itertools.cycle([3, 0, 0, 7, 3])
    prompts, params = random_prompts(3, 90, 1), [*PARAMS, greedy(4, logprobs=2)]
    expected = unspeculated(target, prompts, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(sizes))
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 48, "enable_prefix_caching": False}
    settings = {"tree": "best-first", "max_nodes": 15}
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine(target, models.standalone, 4, settings, **limits) as tree,
    ):
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.counts["mixed_replays"] == run.counts["mixed_steps"] > 0
