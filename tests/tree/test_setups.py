"""Trees on other models and engine settings, against no speculation. Exact, in float32."""

import pytest
import torch

from tests.engines import random_prompts
from tests.tree.unchanged import BEST_FIRST, PROMPTS, run_unchanged

pytestmark = pytest.mark.emulated


def test_sliding_windows_soft_caps_and_two_kv_groups(models):
    run_unchanged(models.windowed, models.standalone, {"tree": "star", "width": 7}, tokens=24)


@pytest.mark.parametrize("target", ["shared_kv", "sinks"])
def test_layers_that_share_kv_heads_of_64_to_256_and_sinks(models, target):
    run_unchanged(getattr(models, target), models.standalone, {"tree": "star", "width": 5})


def test_m_rope_after_a_prompt_whose_positions_lag(models, monkeypatch):
    def as_after_an_image(self, tokens, features):
        return torch.arange(len(tokens)) // torch.tensor([[3], [2], [4]]), -(len(tokens) // 2)

    model = "vllm.model_executor.models.qwen2_vl.Qwen2VLForConditionalGeneration"
    monkeypatch.setattr(f"{model}.get_mrope_input_positions", as_after_an_image)
    run_unchanged(models.mrope, models.standalone, BEST_FIRST, both={"language_model_only": True})


def test_an_fp8_kv_cache_with_scales(models):
    fp8 = {"kv_cache_dtype": "fp8", "load_format": "graft_scaled_kv"}
    run_unchanged(models.dense, models.dflash, BEST_FIRST, both=fp8)


def test_an_int8_kv_cache_whose_scales_move_with_the_accepted_path(models):
    int8 = {"kv_cache_dtype": "int8_per_token_head"}
    run_unchanged(models.dense, models.standalone, BEST_FIRST, both=int8)


def test_mixture_of_experts(models):
    run_unchanged(models.moe, models.dflash, BEST_FIRST)


def test_synchronous_scheduling_and_a_star_from_dflash(models):
    run_unchanged(models.dense, models.dflash, {"tree": "star", "width": 4}, async_scheduling=False)


@pytest.mark.thorough
def test_255_nodes(models):
    settings = {"tree": "best-first", "nodes": 255}
    run = run_unchanged(models.dense, models.dflash, settings, prompts=PROMPTS[:1])
    assert run.drafts_per_step > 200


def test_fewer_nodes_for_larger_batches(models):
    speculation = {"num_speculative_tokens_per_batch_size": [(1, 1, 20), (2, 12, 9)]}
    run = run_unchanged(models.dense, models.dflash, BEST_FIRST, speculation=speculation)
    assert run.counts["verified_tokens"] < 15 * run.counts["drafts"]


def test_preemption(models):
    small_cache = {"block_size": 16, "num_gpu_blocks_override": 11, "max_model_len": 128}
    prompts = random_prompts(20, 21, 22)
    run = run_unchanged(models.dense, models.dflash, BEST_FIRST, 30, prompts, **small_cache)
    assert run.counts["preemptions"] > 0
