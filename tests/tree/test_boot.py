"""An engine that starts as on a GPU gives the tokens without speculation.

There vLLM first profiles with no KV cache, then captures on a small one, and only then makes the
real one. The emulator's own start-up skips all that.
"""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config

from graft.experimental.tree.sizing.budget import Budget
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.probe import trees_of
from tests.replays import default_mode

pytestmark = pytest.mark.emulated

AUTO = {"tree": "best-first", "max_nodes": 7}
SETUPS = {
    "dense": ("dense", "dflash", AUTO),
    "truncated": ("moe", "dflash", AUTO | {"trunc": 0.01}),
    "delta": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", AUTO),
    "latent": ("latent_with_mtp", "latent_with_mtp", AUTO),
    "sparse": ("sparse_with_mtp", "sparse_with_mtp", AUTO),
    "mamba": ("nemotron_h", "standalone", AUTO),
    "truncated chain": ("moe", "dflash", {"trunc": 0.01}),
}
THOROUGH = ("sparse", "mamba", "truncated chain")


@contextlib.contextmanager
def gpu_start_up():
    """Yields the modes of the graphs that the engines would have captured."""
    from graft.emulator.worker import EmulatedWorker

    graphs = importlib.import_module("vllm.v1.worker.gpu.cudagraph_utils")
    modes = set()

    def run_the_ends(manager, prepare, *unused, **also_unused):
        """The largest and the smallest graph of each mode run, as before a capture."""
        for mode, each in manager._capture_descs.items():
            modes.add(mode.name)
            for graph in (each[0], each[-1]):
                prepare(graph)(CUDAGraphMode.NONE)

    @torch.inference_mode()
    def profile(worker):
        runner = worker.model_runner
        runner.profile_run()
        with set_current_vllm_config(worker.vllm_config):
            graphs._init_minimal_kv_cache_for_profiling(runner)
        runner.capture_model(profile_only=True)
        graphs._teardown_profiling_state(runner)
        return worker.cache_config.kv_cache_memory_bytes

    def warm_up(worker, stock=EmulatedWorker.compile_or_warm_up_model):
        runner, warmup = worker.model_runner, importlib.import_module("vllm.v1.worker.gpu.warmup")
        if trees := trees_of(runner):
            for kind, members in zip(
                trees.layers.kinds, trees.layers.members.values(), strict=True
            ):
                getattr(kind, "cold_layers", set()).update(layer for layer, _ in members)
        runner._dummy_run(runner.decode_query_len, uniform_decode=True)
        runner._dummy_run(13)
        warmup.warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
        return stock(worker)

    nothing = dict.fromkeys(("empty_cache", "synchronize"), mock.DEFAULT)
    with (
        default_mode(CUDAGraphMode.FULL_AND_PIECEWISE),
        mock.patch.object(graphs, "has_compiled_submodule", lambda model: True),
        mock.patch("vllm.v1.worker.gpu.model_runner.has_compiled_submodule", lambda model: True),
        mock.patch.object(graphs.CudaGraphManager, "capture", run_the_ends),
        mock.patch("graft.experimental.tree.adapters.drafters.backlog.Backlog.capture"),
        mock.patch.multiple(torch.accelerator, get_memory_info=lambda: (0, 0), **nothing),
        mock.patch.multiple(
            EmulatedWorker, determine_available_memory=profile, compile_or_warm_up_model=warm_up
        ),
    ):
        yield modes


@pytest.mark.parametrize("setup", [thorough(each) if each in THOROUGH else each for each in SETUPS])
def test_the_profile_the_captures_and_the_warm_up_leave_no_trace(models, monkeypatch, setup):
    target, drafter, settings = SETUPS[setup]
    target, prompts, params = getattr(models, target), random_prompts(3, 9), greedy(6, logprobs=2)
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 1)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 40, "max_model_len": 64}
    with (
        gpu_start_up() as modes,
        engine_with(models, drafter, settings, 3, target, **options) as started,
    ):
        run = started.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.counts["drafts"] > 0
    has_pieces = setup in ("latent", "sparse", "truncated chain")
    assert modes == ({"FULL", "PIECEWISE"} if has_pieces else {"FULL"})


@pytest.mark.parametrize("settings", [{"tree": "best-first", "nodes": 1}, {"trunc": 0.01}], ids=str)
def test_no_step_of_the_warm_up_has_more_requests_than_the_drafter_can_take(models, settings):
    options = {"max_num_seqs": 12, "max_num_batched_tokens": 40, "max_model_len": 64}
    with engine(models.moe, models.dflash, None, settings, **options) as started:
        worker, seen = started.llm.llm_engine.model_executor.driver_worker.worker, []
        warmup = importlib.import_module("vllm.v1.worker.gpu.warmup")
        dflash = importlib.import_module("vllm.v1.worker.gpu.spec_decode.dflash.speculator")

        def propose(drafter, batch, *args, stock=dflash.DFlashSpeculator.propose, **kwargs):
            seen.append(batch.num_reqs)
            assert batch.num_reqs * drafter.num_query_per_req <= drafter.max_num_tokens
            return stock(drafter, batch, *args, **kwargs)

        steps = (worker.model_runner, worker.execute_model, worker.sample_tokens)
        with (
            mock.patch.object(dflash.DFlashSpeculator, "propose", propose),
            mock.patch.object(torch.accelerator, "synchronize"),
            torch.inference_mode(),
        ):
            warmup.warmup_kernels(*steps)
            warmup.run_mixed_prefill_decode_warmup(*steps, 40, spread_prefills=True)
    assert seen[-1] == 8
