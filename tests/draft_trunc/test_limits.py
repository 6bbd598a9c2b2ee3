import logging

import pytest
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from graft.errors import GraftError
from graft.experimental import draft_trunc
from tests.engines import engine, greedy, random_prompts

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
