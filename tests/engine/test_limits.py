"""Each of vLLM's options that changes a step is either refused, or leaves the output unchanged."""

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from graft import emulator
from graft.launch.drafter import speculative_config
from tests.engines import assert_same_logprobs, engine, random_prompts, with_settings

pytestmark = pytest.mark.emulated

FEATURES = [{"tree": "star"}, {"trunc": 0.3}]
TWO_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}


class OwnScheduler(AsyncScheduler): ...


def configure(models, settings, **arguments):
    chain = speculative_config(models.moe, models.dflash, None)
    with with_settings(**settings):
        return EngineArgs(models.moe, speculative_config=chain, **arguments).create_engine_config()


@pytest.mark.parametrize("settings", FEATURES)
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"kernel_config": {"monokernel": True}}, "--monokernel"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "--monokernel"),
        ({"scheduler_cls": "builtins.object"}, "--scheduler-cls"),
        ({"worker_cls": "builtins.object"}, "--worker-cls"),
    ],
)
def test_options_are_refused_before_weights_load(models, settings, arguments, reason):
    with pytest.raises(ValueError, match=f"not work with .*{reason}"):
        configure(models, settings, **arguments)


@pytest.mark.parametrize("settings", FEATURES)
def test_other_makers_gpus_are_refused(models, settings, monkeypatch):
    assert not current_platform.is_cuda()
    monkeypatch.setattr(emulator, "requested", lambda: False)
    with pytest.raises(ValueError, match="ROCm"):
        configure(models, settings)


def test_the_options_that_are_allowed_leave_the_output_unchanged(models):
    options = {
        "enable_prompt_embeds": True,
        "masked_token_ids": [3],
        "logprobs_mode": "processed_logprobs",
        "return_sampling_mask": True,
        "use_fp64_gumbel": True,
        "kv_cache_dtype": "fp8",
        "kv_cache_dtype_skip_layers": ["0"],
        "scheduling_policy": "priority",
        "scheduler_cls": OwnScheduler,
        "async_scheduling_depth": 3,
    }
    embeds = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    prompts = [*random_prompts(9), {"prompt_embeds": embeds}]
    params = SamplingParams(seed=1, top_k=4, max_tokens=10, logprobs=1, ignore_eos=True)
    with engine(models.moe, **options) as plain:
        expected = plain.generate(prompts, params)
    settings = {"tree": "best-first", "nodes": 15, "trunc": 0, "live": 12}
    with engine(models.moe, models.dflash, settings=settings, **options) as both:
        run = both.generate(prompts, params)
    assert_same_logprobs(run, expected)
    masks = [[each.sampling_mask for each in one.outputs] for one in (run, expected)]
    assert masks[0] == masks[1] and None not in masks[0]
    assert run.counts["side_branches"] > 0 and run.verified_per_step < run.drafts_per_step


@pytest.mark.thorough
def test_expert_parallelism_leaves_the_output_unchanged(models, forked_ranks):
    prompts = random_prompts(3, 9)
    params = SamplingParams(temperature=0, max_tokens=10, logprobs=1, ignore_eos=True)
    with engine(models.moe) as plain:
        expected = plain.generate(prompts, params)
    settings = {"tree": "best-first", "nodes": 15, "trunc": 0, "live": 12}
    with engine(models.moe, models.dflash, settings=settings, **TWO_RANKS) as ranks:
        run = ranks.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0 and run.verified_per_step < run.drafts_per_step


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_USE_RUST_FRONTEND", "auto"), ("VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME", "1")],
)
def test_variables_are_refused_too(models, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"not work with {name}={value}"):
        configure(models, FEATURES[0])
