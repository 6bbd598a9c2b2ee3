"""Engines with MLA give the same tokens with trees as with no speculation."""

from unittest import mock

import pytest
from vllm import SamplingParams

from graft.experimental.tree.adapters.layers.mla import kind
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.tree.unchanged import BEST_FIRST, assert_greedy_in_transformers, run_unchanged

PROMPTS = random_prompts(3, 90)
PARAMS = [
    greedy(20, logprobs=2),
    SamplingParams(seed=1, max_tokens=20, logprobs=2, ignore_eos=True),
]


@pytest.mark.emulated
class TestEngine:
    @pytest.mark.parametrize("family", ["latent_with_mtp", thorough("glm_lite")])
    def test_the_tokens_are_those_without_speculation_and_in_transformers(self, models, family):
        target = getattr(models, family)
        with mock.patch.object(kind, "attend_latent", wraps=kind.attend_latent) as kernel:
            run = run_unchanged(target, models.standalone, BEST_FIRST)
        assert kernel.call_count == 2 * run.counts["tree_steps"] > 0
        assert_greedy_in_transformers(target, run)

    @pytest.fixture(scope="class")
    def expected(self, models):
        with engine(models.latent_with_mtp) as plain:
            return plain.generate(PROMPTS, PARAMS)

    @pytest.mark.parametrize(
        ("drafter", "settings"),
        [
            ("latent_with_mtp", {"tree": "star", "width": 4}),
            (None, {"tree": "best-first", "nodes": 15}),
        ],
        ids=["star", "lookup"],
    )
    def test_each_drafter_gives_the_same_samples(self, models, expected, drafter, settings):
        with engine_with(models, drafter, settings, 4, models.latent_with_mtp) as tree:
            run = tree.generate(PROMPTS, PARAMS)
        assert_same_logprobs(run, expected)
        assert run.counts["side_branches"] > 0

    def test_an_fp8_cache_with_scales(self, models):
        fp8 = {"kv_cache_dtype": "fp8", "load_format": "graft_scaled_kv"}
        run_unchanged(models.latent_with_mtp, models.standalone, BEST_FIRST, both=fp8)
