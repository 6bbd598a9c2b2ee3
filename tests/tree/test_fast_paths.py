"""With default flags, each fast path is really taken. None of them would say that it is off."""

import itertools
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree.builders import tuned
from graft.experimental.tree.sizing.budget import Budget
from tests.engines import (
    NEAR_TIE,
    assert_same_logprobs,
    engine,
    first_difference_gaps,
    greedy,
    random_prompts,
    runner_of,
)
from tests.probe import trees_of
from tests.replays import default_mode, replayed_graphs
from tests.tree.traffic import constrained

DEFAULT = {"tree": "best-first"}
EXPECTED = dict.fromkeys(("async scheduling", "tuned scores", "backlog"), True) | {"graphs": "FULL"}
SHORT = random_prompts(*[2] * 50)  # enough for DFlash to leave out the deeper logits


@pytest.mark.emulated
@pytest.mark.parametrize("given", [None, "FULL_AND_PIECEWISE"])
def test_whole_graphs_are_chosen_unless_the_user_gave_a_mode(models, given):
    arguments = {"compilation_config": {"cudagraph_mode": given}} if given else {}
    with (
        default_mode(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine(models.dense, models.dflash, None, DEFAULT, max_num_seqs=2, **arguments) as tree,
    ):
        (paths,) = tree.llm.collective_rpc("fast_paths")
    assert paths == EXPECTED | {"graphs": given or "FULL", "drafter's graphs": False}


@pytest.mark.emulated
def test_the_short_cuts_of_a_step_run(models, monkeypatch):
    monkeypatch.setattr(Budget, "choose", lambda *unused: 1)
    monkeypatch.setattr(tuned, "add_hints", hints := mock.Mock(wraps=tuned.add_hints))
    bound = greedy(4, structured_outputs=StructuredOutputsParams(regex="ab:ab:ab"))
    params = [bound, *[SamplingParams(seed=1, top_k=3, max_tokens=4, ignore_eos=True)] * 49]
    prompts = [{"prompt_token_ids": [*each["prompt_token_ids"], 7]} for each in SHORT]
    options = constrained(models) | {"max_num_seqs": len(prompts)}
    with engine(models.dense, models.dflash, None, DEFAULT, **options) as tree:
        core = tree.llm.llm_engine.engine_core.engine_core
        core.scheduler.structured_output_manager.allowance.seconds = lambda: float("inf")
        drafter = core.model_executor.driver_worker.model_runner.speculator
        drafter._list_choices = shallow = mock.Mock(wraps=drafter._list_choices)
        run = tree.generate(prompts, params)
    assert run.counts["ragged_steps"] > 0 and hints.called
    assert min(depth for (*_, depth), _ in shallow.call_args_list) == 2


@pytest.mark.emulated
def test_graphs_of_any_batch_are_planned_for_the_longest_request_with_trees_or_without(
    models, monkeypatch
):
    monkeypatch.setattr("graft.experimental.tree.adapters.graphs._MOST_EQUAL", 2)
    sizes = itertools.cycle([0] * 4 + [3] * 2)
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(sizes))
    prompts, params = random_prompts(3, 9, 1, 20, 7, 12), greedy(12, logprobs=3)
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, params)
    setup = (models.dense, models.dflash, None, DEFAULT | {"max_nodes": 3})
    with replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE), engine(*setup, max_num_seqs=4) as tree:
        runner, planned = runner_of(tree), {False: [], True: []}
        manager, replay = runner.cudagraph_manager, runner.cudagraph_manager.run_fullgraph

        def noted(graph):
            if graph.uniform_token_count is None:
                rows = trees_of(runner).repeats.last.max_query_len
                planned[graph in manager.plain_twins.values()].append(rows == graph.num_tokens)
            return replay(graph)

        manager.run_fullgraph = noted
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert len(planned[True]) > 3 and set(planned[True]) == set(planned[False]) == {True}
    assert run.counts["tree_steps"] > 0


@pytest.mark.gpu
def test_a_busy_server_runs_0_nodes_without_the_trees_kernels_and_can_draft_again(models):
    prompts, params = random_prompts(*range(2, 92)), greedy(12, logprobs=10)
    with engine(models.dense, enforce_eager=True) as plain:
        reference = plain.generate(prompts, params)
    options = {"max_num_seqs": 80, "max_num_batched_tokens": 512}
    with engine(models.dense, models.dflash, None, DEFAULT, **options) as tree:
        for nodes in (0, 3, 0):
            tree.llm.collective_rpc("choose_nodes", args=(nodes,))
            run = tree.generate(prompts, params)
            assert max(first_difference_gaps(run, reference), default=0) <= NEAR_TIE
            assert run.counts["plain_replays" if nodes == 0 else "ragged_replays"] > 5


@pytest.mark.gpu
def test_on_a_gpu_every_step_replays_a_whole_graph(models):
    options = {"compilation_config": {}, "max_num_batched_tokens": 512}
    with engine(models.dense, models.dflash, None, DEFAULT, **options) as tree:
        assert tree.llm.collective_rpc("fast_paths") == [EXPECTED | {"drafter's graphs": True}]
        tree.llm.collective_rpc("choose_nodes", args=(15,))
        run = tree.generate(random_prompts(3, 30, 1, 400, 17, 350, 64), greedy(24))
    assert run.counts["mixed_replays"] == run.counts["mixed_steps"] > 0
    assert run.counts["ragged_replays"] == run.counts["ragged_steps"] > 0
    assert run.counts["graph_replays"] >= run.counts["tree_steps"]
    assert run.counts["compiled_after_boot"] == []
