"""Trees on MLA: the kernel against each node on its own, and engines against no speculation."""

import random
from unittest import mock

import pytest
import torch
from vllm import SamplingParams

from graft.experimental.tree.layers.attention import hopper
from graft.experimental.tree.layers.attention import nodes as hopper_nodes
from graft.experimental.tree.layers.attention.kernel import tree_attention
from graft.experimental.tree.layers.mla import flash, kind
from graft.experimental.tree.layers.rows import TreeRows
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
SCALE = 0.1


class Case:
    """A batch of random trees on a latent cache, whose values fp8 can hold."""

    def __init__(
        self,
        device,
        nodes,
        heads,
        latent,
        tail,
        key_scale=1,
        contexts=(150, 0, 29),
        half=torch.bfloat16,
        **options,
    ):
        torch.manual_seed(nodes)
        dtype = half if device.type == "cuda" else torch.float32
        self.batch = batch = random_batch(device, nodes, nodes, contexts)
        pages, width = (max(contexts) + nodes) // 16 + 1, latent + tail
        self.table = torch.randperm(3 * pages, device=device).view(3, pages).int()
        self.cache = torch.full((3 * pages, 1, 16, width), torch.nan, dtype=dtype, device=device)
        query = torch.randn(len(batch.positions), heads, width, device=device).to(dtype)
        self.query, self.tail = query.split([latent, tail], 2)
        self.lengths = batch.row_starts.diff() + torch.tensor(contexts, device=device).int()
        self.output = query.new_empty(self.query.shape)
        self.expected, self.before_nodes = [], []
        for request, start, parents in batch.requests():
            position = torch.arange(contexts[request] + len(parents), device=device)
            keys = torch.randn(len(position), width, device=device).to(FP8).to(dtype)
            self.cache[self.table[request, position // 16], 0, position % 16] = keys
            keys = keys[:, None].float().cpu() * key_scale
            own = query[start : start + len(parents)].float().cpu()
            self.expected.append(
                reference(own, keys, keys[..., :latent], parents, SCALE, **options)
            )
            seen = keys[: contexts[request] + 1, 0]
            scores = SCALE * own @ seen.T
            self.before_nodes.append((scores.softmax(2) @ seen[:, :latent], scores.logsumexp(2)))

    def attend_to_context(self):
        """Returns the `prior`."""
        results, log_totals = map(torch.cat, zip(*self.before_nodes, strict=True))
        self.output.copy_(results)
        return log_totals.T.contiguous().to(self.output.device)

    def check(self, cache, **options):
        batch = (self.table, self.batch.row_starts, self.lengths, self.batch.trees)
        options |= {"scale": SCALE, "tail": self.tail}
        tree_attention(self.query, cache, self.output, *batch, **options)
        output, limit = self.output.float().cpu(), TOLERANCE[self.output.dtype]
        torch.testing.assert_close(output, torch.cat(self.expected), atol=limit, rtol=limit)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("nodes", "heads", "latent", "tail", "splits"),
    [(1, 1, 32, 16, 1), (7, 16, 512, 64, 3), (15, 20, 512, 64, 1), (40, 3, 96, 32, 2)],
)
def test_each_node_attends_to_the_latents_of_its_own_path(
    device, nodes, heads, latent, tail, splits, is_fp8
):
    case = Case(device, nodes, heads, latent, tail, 0.5 if is_fp8 else 1, contexts=(150, 1, 29))
    scales = (torch.tensor([0.5], device=device),) * 2 if is_fp8 else ()
    case.check(case.cache.to(FP8) if is_fp8 else case.cache, scales=scales, splits=splits)


@pytest.mark.parametrize(("nodes", "heads"), [(1, 2), (7, 20), (40, 3)])
def test_the_nodes_can_be_added_to_a_result_for_the_context(device, nodes, heads):
    case = Case(device, nodes, heads, 96, 32)
    case.check(case.cache, prior=case.attend_to_context())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_on_hopper_the_nodes_are_added_by_a_cuda_kernel(device, seed):
    if not hopper.is_hopper(device):
        pytest.skip("needs Hopper")
    draw = random.Random(seed)
    nodes, heads = [1, 2, 15, 16, 33, 100][seed % 6], draw.choice([1, 8, 16, 20, 128])
    contexts = draw.sample([0, 1, 15, 16, 29, 150], 3)
    half = [torch.bfloat16, torch.float16][seed // 6]
    case = Case(device, nodes, heads, draw.choice([256, 512]), 64, contexts=contexts, half=half)
    with mock.patch.object(hopper_nodes, "launch", wraps=hopper_nodes.launch) as launch:
        case.check(case.cache, prior=case.attend_to_context())
    launch.assert_called_once()


@pytest.mark.parametrize("option", ["sinks", "window", "soft_cap", "scales", "plans"])
def test_a_result_for_the_context_spoils_no_option(device, option):
    values = {"sinks": torch.full((20,), 4.0, device=device), "window": 3, "soft_cap": 1.0}
    options = {option: values[option]} if option in values else {}
    case = Case(device, 7, 20, 256, 64, 0.5 if option == "scales" else 1, **options)
    cache, prior = case.cache, case.attend_to_context()
    if option == "scales":
        cache, options["scales"] = cache.to(FP8), (torch.tensor([0.5], device=device),) * 2
    elif option == "plans":
        options = {"plans": {}, "splits": 3}
    case.check(cache, prior=prior, **options)


def test_that_kernel_compiles():
    assert hopper_nodes.build(torch.bfloat16, 20, 512, 16, 64, 2).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize(("nodes", "heads"), [(1, 16), (7, 20), (15, 16), (63, 128)])
def test_flash_attention_can_give_that_result(device, nodes, heads):
    if not flash.fa_utils.flash_attn_supports_mla():
        pytest.skip("FlashAttention takes MLA only on Hopper")
    case = Case(device, nodes, heads, 512, 64, contexts=(3000, 0, 29))
    case.cache.nan_to_num_()  # it reads whole pages
    rows = TreeRows(case.batch.row_starts, case.lengths, case.table, 16, nodes + 1)
    inputs = (case.query, case.tail, case.cache[:, 0])
    prior = flash.FlashContexts(rows, *inputs).attend(*inputs, case.output, SCALE)
    case.check(case.cache, prior=prior)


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
        fp8 = {"kv_cache_dtype": "fp8", "load_format": "graft_scaled_kv"}
        run_unchanged(models.latent_with_mtp, models.standalone, BEST_FIRST, both=fp8)
