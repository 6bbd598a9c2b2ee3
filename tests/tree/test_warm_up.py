"""On a GPU, vLLM warms up with made-up requests, which say nothing about the traffic."""

import dataclasses
import importlib
import math
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from graft.experimental.tree.sizing import gains
from tests.engines import budget_of, core_of, engine_with, greedy, random_prompts

COUNTERS = ["graft:verified_steps_total", "graft:nodes_verified_total"]


@pytest.mark.emulated
def test_its_steps_reach_neither_the_metrics_nor_the_budget(models, monkeypatch):
    for horizon in ("_RECENT_STEPS", "_RECENT_TREES"):  # so that no count fades
        monkeypatch.setattr(gains, horizon, math.inf)
    tuned = importlib.import_module("graft.experimental.tree.builders.tuned")
    settings = {"tree": "best-first", "max_nodes": 3}
    with engine_with(models, "dflash", settings, max_num_seqs=2, async_scheduling=False) as tree:
        worker, budget = core_of(tree).model_executor.driver_worker, budget_of(tree)
        warmup = importlib.import_module("vllm.v1.worker.gpu.warmup")  # after the emulator is up
        monkeypatch.setattr(tuned, "add_hints", hints := mock.Mock(wraps=tuned.add_hints))
        warmup.warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        assert worker.take_counts()["tree_steps"] > 0
        assert hints.called  # so that no request waits for that kernel to compile

        budget.choose = lambda batch, cap: 3
        before = [*map(REGISTRY.get_sample_value, COUNTERS)]
        steps = tree.generate(random_prompts(5), greedy(6)).counts["tree_steps"]
        after = map(REGISTRY.get_sample_value, COUNTERS)

    assert steps > 0
    assert [new - old for old, new in zip(before, after, strict=True)] == [steps, 3 * steps]
    assert [band.trees for band in budget.gains.bands] == [steps] * 2


@pytest.mark.emulated
@pytest.mark.parametrize("drafter", ["dflash", "standalone"])
def test_a_dummy_run_may_have_more_requests_than_the_drafter_takes(models, monkeypatch, drafter):
    """A graph for any batch has a request for each token, and a dummy run fills them all."""
    settings = {"tree": "best-first", "nodes": 3}
    with engine_with(models, drafter, settings, max_num_seqs=16, max_num_batched_tokens=24) as tree:
        runner = tree.llm.llm_engine.model_executor.driver_worker.model_runner
        manager, dispatch = runner.cudagraph_manager, runner.cudagraph_manager.dispatch
        passes = mock.Mock(wraps=runner.speculator._run_model)
        monkeypatch.setattr(runner.speculator, "_run_model", passes)
        one_draft = 1 if drafter == "dflash" else runner.speculator.shape.depth
        runner._dummy_run(16)
        assert passes.call_count == one_draft

        def as_a_graph(*args, **kwargs):
            return dataclasses.replace(dispatch(*args, **kwargs), num_tokens=16, num_reqs=16)

        with mock.patch.object(manager, "dispatch", as_a_graph):
            _, last_rows = runner._dummy_run(15)  # vLLM would pad a run of equal requests
        assert len(last_rows) == 16 and passes.call_count == one_draft
        assert tree.generate(random_prompts(5), greedy(6)).counts["tree_steps"] > 0


@pytest.mark.emulated
def test_with_memory_it_builds_trees_both_with_a_grammars_sketches_and_without(models, monkeypatch):
    """Each is a kernel of its own."""
    tuned = importlib.import_module("graft.experimental.tree.builders.tuned")
    settings = {"tree": "best-first", "max_nodes": 3, "memory": 256}
    with engine_with(models, None, settings, max_num_seqs=2) as tree:
        worker = tree.llm.llm_engine.model_executor.driver_worker
        warmup = importlib.import_module("vllm.v1.worker.gpu.warmup")
        monkeypatch.setattr(tuned, "build_tuned", build := mock.Mock(wraps=tuned.build_tuned))
        warmup.warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert {call.args[-4] is None for call in build.call_args_list} == {True, False}
