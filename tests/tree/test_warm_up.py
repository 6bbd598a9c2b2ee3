"""On a GPU, vLLM warms up with made-up requests, which say nothing about the traffic."""

import importlib
import math
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from graft.experimental.tree.sizing import gains
from tests.engines import engine_with, greedy, random_prompts

COUNTERS = ["graft:verified_steps_total", "graft:nodes_verified_total"]


@pytest.mark.emulated
def test_its_steps_reach_neither_the_metrics_nor_the_budget(models, monkeypatch):
    for horizon in ("_RECENT_STEPS", "_RECENT_TREES"):  # so that no count fades
        monkeypatch.setattr(gains, horizon, math.inf)
    tuned = importlib.import_module("graft.experimental.tree.build.tuned")
    settings = {"tree": "best-first", "max_nodes": 3}
    with engine_with(models, "dflash", settings, max_num_seqs=2, async_scheduling=False) as tree:
        core = tree.llm.llm_engine.engine_core.engine_core
        worker, budget = core.model_executor.driver_worker, core.scheduler.dynamic_sd_lookup.budget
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
    assert [rung.trees for rung in budget.gains.rungs] == [steps] * 2
