"""A pipeline's stages verify the same trees, and commit the same paths. Exact, in float32."""

import random
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.config import CUDAGraphMode

from tests.engines import (
    assert_same_logprobs,
    core_of,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.models import VOCABULARY
from tests.replays import replayed_graphs
from tests.tree.test_fleets import AUTO, tree_of
from tests.tree.test_path import PARAMS, PROMPTS
from tests.tree.traffic import MAX_MODEL_LEN, constrained, random_request, serve

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("forked_ranks")]

STAGES = {"pipeline_parallel_size": 2}
TREES = {"tree": "best-first", "nodes": 15}


def side_branches(run):
    return run.ranks[-1]["side_branches"]


@pytest.mark.parametrize(
    ("drafter", "nodes"), [(None, "auto"), ("dflash", 7), thorough("standalone", "auto")]
)
def test_auto_gives_two_stages_one_path(models, drafter, nodes):
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, drafter, AUTO | {"nodes": nodes}, **STAGES) as stages:
        run = stages.generate(PROMPTS, PARAMS)
        assert tree_of(stages) == "path"
    assert_same_logprobs(run, expected)
    assert 0 < run.counts["accepted_tokens"] < run.counts["draft_tokens"]


@pytest.mark.parametrize(
    ("target", "drafter", "settings", "arguments"),
    [
        thorough("dense", "dflash", {"tree": "best-first"}, {}),
        thorough("dense", None, TREES, {"tensor_parallel_size": 2}),
        thorough("dense", "eagle3", {"tree": "star"}, {}),
        thorough("latent_with_mtp", "latent_with_mtp", TREES, {}),
        thorough("sparse_with_mtp", "sparse_with_mtp", TREES, {}),
    ],
)
def test_whole_trees_keep_the_tokens(models, target, drafter, settings, arguments):
    target = getattr(models, target)
    with engine(target) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine_with(models, drafter, settings, 3, target, **STAGES, **arguments) as stages:
        run = stages.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert side_branches(run) > 0


@pytest.mark.thorough
def test_every_stage_replays_whole_graphs(models):
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 64}
    small["worker_extension_cls"] = "tests.replaying_probe.Probe"
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine_with(models, "dflash", TREES, **STAGES, **small) as stages,
    ):
        run = stages.generate(PROMPTS, PARAMS)
    assert_same_logprobs(run, expected)
    assert side_branches(run) > 0
    assert run.ranks[0]["graph_replays"] == run.ranks[1]["graph_replays"] > 0


def test_a_late_commit_spares_the_blocks_of_aborted_and_preempted_requests(models):
    generator = random.Random(0)
    prefix = generator.choices(range(VOCABULARY), k=32)
    requests = [random_request(generator, prefix) for _ in range(24)]
    both = constrained(models) | {"max_model_len": MAX_MODEL_LEN, "block_size": 16}
    with engine(models.dense, **both) as plain:
        expected = serve(plain.llm.llm_engine, requests)
    small = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 128}
    with engine_with(models, "dflash", TREES, **STAGES, **both, **small) as stages:
        results = serve(stages.llm.llm_engine, requests)
        counts, last_stage = stages.counters(), stages.llm.collective_rpc("take_counts")[-1]
    for index, result in expected.items():
        assert results[index] == pytest.approx(result, abs=1e-4), requests[index]
    assert counts["preemptions"] > 0 and last_stage["side_branches"] > 0


@pytest.mark.thorough
def test_a_path_is_committed_before_its_blocks_serve_another_request(models):
    """A scheduler that idles gets a step's result before vLLM hands it to the first stage."""
    endless = SamplingParams(seed=0, max_tokens=400, ignore_eos=True)
    prompts, answers, cached, both = [], [], 0, {"block_size": 16}
    with engine_with(models, "dflash", TREES | {"nodes": 63}, **STAGES, **both) as stages:
        llm, core = stages.llm, core_of(stages)
        for index, prompt in enumerate(random_prompts(*[14] * 8)):
            name = llm.llm_engine.add_request(str(index), prompt, endless.clone())
            request = core.scheduler.requests[name]
            while not request.spec_token_ids or request.num_in_flight_tokens < 64:
                llm.llm_engine.step()
            with mock.patch.object(core.scheduler, "should_schedule", lambda: False):
                while core.batch_queue:
                    llm.llm_engine.step()
            prompts.append({"prompt_token_ids": [*request.all_token_ids, 1]})
            llm.llm_engine.abort_request([str(index)])
            (result,) = llm.generate(prompts[-1:], greedy(1, logprobs=2), use_tqdm=False)
            answers.append(result.outputs[0].cumulative_logprob)
            cached += result.num_cached_tokens
    with engine(models.dense, **both) as plain:
        expected = plain.generate(prompts, greedy(1, logprobs=2)).outputs
    assert answers == pytest.approx([each.cumulative_logprob for each in expected], abs=1e-4)
    assert cached > 0
