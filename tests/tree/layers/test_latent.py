"""Trees on MLA: the kernel against each node on its own, and engines against no speculation."""

from unittest import mock

import pytest
import torch
from vllm import SamplingParams

from graft.experimental.tree.layers.attention.kernel import tree_attention
from graft.experimental.tree.layers.mla import kind
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.tree.layers.test_attention import FP8, TOLERANCE, reference
from tests.tree.random_trees import random_batch
from tests.tree.unchanged import BEST_FIRST, assert_greedy_in_transformers, run_unchanged

PROMPTS = random_prompts(3, 90)
PARAMS = [
    greedy(20, logprobs=2),
    SamplingParams(seed=1, max_tokens=20, logprobs=2, ignore_eos=True),
]


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("nodes", "heads", "latent", "tail", "splits"),
    [(1, 1, 32, 16, 1), (7, 16, 512, 64, 3), (15, 20, 512, 64, 1), (40, 3, 96, 32, 2)],
)
def test_each_node_attends_to_the_latents_of_its_own_path(
    device, nodes, heads, latent, tail, splits, is_fp8
):
    torch.manual_seed(nodes)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    batch, scale = random_batch(device, nodes, nodes, [150, 1, 29]), 0.5 if is_fp8 else 1
    table = torch.randperm(3 * 12, device=device).view(3, 12).int()
    cache = torch.full((table.numel(), 1, 16, latent + tail), torch.nan, dtype=dtype, device=device)
    query = torch.randn(len(batch.positions), heads, latent + tail, device=device).to(dtype)
    expected, lengths = [], []
    for request, start, parents in batch.requests():
        lengths.append(batch.contexts[request] + len(parents))
        position = torch.arange(lengths[-1], device=device)
        keys = torch.randn(lengths[-1], latent + tail, device=device).to(FP8).to(dtype)
        cache[table[request, position // 16], 0, position % 16] = keys
        keys = keys[:, None].float().cpu() * scale
        own = query[start:].float().cpu()
        expected.append(reference(own, keys, keys[..., :latent], parents, 0.1))

    output = query.new_empty(len(query), heads, latent)
    tree_attention(
        query[..., :latent],
        cache.to(FP8) if is_fp8 else cache,
        output,
        table,
        batch.row_starts,
        torch.tensor(lengths, dtype=torch.int32, device=device),
        batch.trees,
        scale=0.1,
        tail=query[..., latent:],
        scales=(torch.tensor([scale], device=device),) * 2 if is_fp8 else (),
        splits=splits,
    )
    limit = TOLERANCE[dtype]
    torch.testing.assert_close(output.float().cpu(), torch.cat(expected), atol=limit, rtol=limit)


@pytest.mark.emulated
class TestEngine:
    @pytest.mark.parametrize("family", ["latent_with_mtp", thorough("glm_lite")])
    def test_the_tokens_are_those_without_speculation_and_in_transformers(self, models, family):
        target = getattr(models, family)
        with mock.patch.object(kind, "tree_attention", wraps=tree_attention) as kernel:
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
        fp8 = {"both": {"kv_cache_dtype": "fp8"}, "first": "scale_kv"}
        run_unchanged(models.latent_with_mtp, models.standalone, BEST_FIRST, **fp8)
