import logging

import pytest
from vllm import EngineArgs
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from graft.engine import graph_limits
from graft.errors import GraftError
from graft.experimental import draft_trunc
from graft.launch.drafter import speculative_config
from tests.engines import engine, greedy, random_prompts, with_settings

pytestmark = pytest.mark.emulated


def boot(model, drafter, settings=None, **arguments):
    with engine(model, drafter, settings={"trunc": 0.3} | (settings or {}), **arguments):
        pass


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"speculation": {"enable_adaptive_verification": True}}, "enable_adaptive_verification"),
        ({"speculation": {"rejection_sample_method": "block"}}, "rejection_sample_method=block"),
        ({"speculation": {"method": "ngram", "model": None}}, "Ngram drafters"),
        ({"settings": {"control": "/dev/null/control"}}, "--control needs a folder"),
        ({"settings": {"trunc_log": "/dev/null/log"}}, "--trunc-log cannot write"),
    ],
)
def test_settings_are_refused(models, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        boot(models.moe, models.dflash, **arguments)


def test_a_drafter_is_needed(models):
    with pytest.raises(ValueError, match="--trunc needs drafts"):
        boot(models.moe, None)


def test_padding_must_reach_the_routers(models, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "0")
    with pytest.raises(ValueError, match="VLLM_MOE_SKIP_PADDING=0"):
        boot(models.moe, models.dflash)


def test_a_backend_that_may_not_skip_expert_minus_one_is_refused(models, monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import (
        FlashInferExperts,
    )
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

    from graft.experimental.draft_trunc.limits import check_experts

    with engine(models.moe, models.dflash, settings={"trunc": 0.3}) as started:
        # The emulator can load no other backend, so it is swapped in after the boot.
        monkeypatch.setattr(FusedMoEKernel, "fused_experts", object.__new__(FlashInferExperts))
        with pytest.raises(GraftError, match=r"FlashInferExperts .* Leave out --trunc"):
            started.llm.collective_rpc(lambda worker: check_experts(worker.model_runner))


def test_a_router_that_ignores_dead_rows_is_refused(models, monkeypatch):
    monkeypatch.setattr(FusedTopKRouter, "masks_padding", False)
    with pytest.raises(GraftError, match="sends dead drafts to experts"):
        boot(models.moe, models.dflash)


def test_a_dense_model_is_told_that_there_is_nothing_to_gain(models, caplog, monkeypatch):
    monkeypatch.setattr(draft_trunc, "logger", logging.getLogger(__name__))
    with engine(models.dense, models.dflash, settings={"trunc": 1}) as dense:
        assert dense.generate(random_prompts(3), greedy(4)).verified_per_step == 4
    assert "nothing to gain" in caplog.text


@pytest.mark.parametrize(("given", "tokens"), [(None, 2048), (64, 64)])
def test_a_busy_step_with_a_prefill_keeps_its_graph(models, monkeypatch, given, tokens):
    """vLLM's own graphs end at 512 tokens, which 32 chains of 15 fill."""
    found, limit = [], graph_limits.limit_graphs

    def note(config, *others):
        limit(config, *others)
        sizes = config.compilation_config
        found.append(sizes.max_prefill_cudagraph_capture_tokens)
        found.append(sizes.max_decode_cudagraph_capture_requests)

    monkeypatch.setattr(graph_limits, "limit_graphs", note)
    chain = speculative_config(models.moe, models.dflash, 15)
    graphs = {"max_prefill_cudagraph_capture_tokens": given}
    with with_settings(trunc=0.3):
        EngineArgs(
            models.moe, speculative_config=chain, compilation_config=graphs
        ).create_engine_config()
    assert found[:2] == [tokens, 128]
