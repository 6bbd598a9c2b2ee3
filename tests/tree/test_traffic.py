"""Mixed traffic on random trees, in a cache that forces preemption, against no speculation."""

import random
import secrets
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.lora.request import LoRARequest

from graft.experimental.tree.sizing.budget import Budget
from tests.engines import engine, engine_with, runner_of, thorough
from tests.models import VOCABULARY
from tests.probe import trees_of
from tests.replays import replayed_graphs
from tests.tree.recalls import Recalls
from tests.tree.traffic import MAX_MODEL_LEN, constrained, random_request, serve

pytestmark = pytest.mark.emulated

DEPTH, NODES = 4, 15
SETUPS = {  # the target, the drafter, the builder, the KV blocks, and how grammars are run
    "lora": ("dense", "dflash", "best-first", 12, "xgrammar", "Implicit"),
    "ragged-lora": ("dense", "standalone", "best-first", 16, "xgrammar", "Letters"),
    "shared-kv": ("shared_kv", "standalone", "star", 24, "guidance", "Letters"),
    "eagle3": ("dense", "eagle3", "best-first", 12, "outlines", "Letters"),
    "moe": ("moe", "dflash2", "best-first", 12, "xgrammar", "Letters"),
    "delta": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", "best-first", 20, "xgrammar", "Letters"),
    "mamba": ("nemotron_h", "dflash", "best-first", 26, "xgrammar", "Letters"),
    "latent": ("latent_with_mtp", "latent_with_mtp", "best-first", 12, "xgrammar", "Letters"),
    "sparse": ("sparse_with_mtp", "sparse_with_mtp", "best-first", 5, "xgrammar", "Letters"),
    "convolution": ("lfm2", "standalone", "star", 30, "guidance", "Letters"),
}
THOROUGH = ("sparse", "convolution")
SYNCHRONOUS = "moe"
WITH_MEMORY = ("lora", "moe")
RAGGED = ("ragged-lora", "eagle3", "moe", "delta", "latent", "sparse")
IN_SHARED_GRAPHS = ("shared-kv", "eagle3", "delta", "mamba", "latent", "convolution")


def random_tree(generator):
    """Parents and tokens, the root included. Siblings hold different tokens."""
    parents, tokens, depths = [0], [-1], [0]
    while len(parents) <= NODES:
        parent, token = generator.randrange(len(parents)), generator.randrange(VOCABULARY)
        if depths[parent] < DEPTH and (parent, token) not in zip(parents, tokens, strict=True):
            parents.append(parent)
            tokens.append(token)
            depths.append(depths[parent] + 1)
    return torch.tensor(parents), torch.tensor(tokens)


def with_random_trees(builder, generator):
    """Half of the trees stay the drafter's, since those are accepted to a greater depth."""
    build = builder.build

    def build_some(batch, *others):
        drafts = build(batch, *others)
        for request, slot in enumerate(batch.idx_mapping):
            if generator.random() < 0.5:
                builder.trees.parents[slot], tokens = random_tree(generator)
                drafts[request] = tokens[1:]
        return drafts

    builder.build = build_some


@pytest.mark.parametrize("setup", [thorough(each) if each in THOROUGH else each for each in SETUPS])
def test_every_response_is_the_one_without_speculation(models, monkeypatch, pytestconfig, setup):
    target, drafter, builder, blocks, backend, reasoner = SETUPS[setup]
    target, generator = getattr(models, target), random.Random(setup)
    prefix = generator.choices(range(VOCABULARY), k=32)
    adapter = LoRARequest("adapter", 1, models.lora) if "lora" in setup else None
    count = pytestconfig.option.requests
    requests = [random_request(generator, prefix, adapter, backend) for _ in range(count)]
    if setup in WITH_MEMORY:  # some come again, and some of those from another user
        monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
        again = generator.sample(requests, count // 3)
        requests += [replace(each, delay=2, salt=generator.choice([None, "b"])) for each in again]

    common = constrained(models, backend, reasoner)
    common |= {"max_model_len": MAX_MODEL_LEN, "enable_lora": bool(adapter)}
    with engine(target, **common) as plain:
        expected = serve(plain.llm.llm_engine, requests)
    cramped = {"block_size": 16, "num_gpu_blocks_override": blocks, "max_num_batched_tokens": 96}
    cramped["block_size"] *= 4 if setup == "sparse" else 1
    cramped["async_scheduling"] = setup != SYNCHRONOUS
    settings = {"tree": builder, "nodes": NODES} | ({"memory": 256} if setup in WITH_MEMORY else {})
    if setup in RAGGED:
        settings |= {"nodes": "auto", "max_nodes": NODES}
        sizes = (0, 1, 3, 3, 3, 7, 7, NODES)
        monkeypatch.setattr(Budget, "choose", lambda *unused: generator.choice(sizes))
    graphs = nullcontext()
    if setup in IN_SHARED_GRAPHS:  # larger steps run without a graph
        graphs = replayed_graphs(CUDAGraphMode.FULL)
        most = 32 if setup == "latent" else 64
        cramped["compilation_config"] = {"max_prefill_cudagraph_capture_tokens": most}
    with graphs, engine_with(models, drafter, settings, DEPTH, target, **common, **cramped) as tree:
        with_random_trees(trees_of(runner_of(tree)).step.builder, generator)
        recalls = Recalls(tree) if setup in WITH_MEMORY else None
        results = serve(tree.llm.llm_engine, requests)
        counts = tree.counters() | tree.llm.collective_rpc("take_counts")[0]
        cache = tree.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager

    seen = {name: counts[name] for name in ("side_branches", "mixed_steps", "preemptions")}
    rescued = [requests[int(name.split("_")[-1])] for name in counts["side_branch_requests"]]
    seen["grammars on side branches"] = sum("structured_outputs" in r.options for r in rescued)
    if setup in RAGGED:
        seen["ragged steps"] = counts["ragged_steps"]
    if setup in IN_SHARED_GRAPHS:
        seen["replays with a prefill"] = counts["mixed_replays"]
        seen["prefills with no graph"] = counts["mixed_steps"] - counts["mixed_replays"]
    if recalls:
        seen["remembered tokens"] = recalls.accepted
    print(f"FIGURE {setup}: {len(results)} responses, {seen}")
    assert len(results) == sum(not request.lifetime for request in requests)
    differences = {
        index: (requests[index], result, expected[index])
        for index, result in results.items()
        if result != pytest.approx(expected[index], abs=1e-3)
    }
    assert not differences, "\n".join(map(str, differences.items()))
    assert all(seen.values()), seen
    assert cache.usage == 0
