"""Mixed traffic on random trees, in a cache that forces preemption, against no speculation."""

import random

import pytest
import torch

from graft.experimental.tree import speculator
from tests.engines import engine
from tests.models import VOCABULARY
from tests.tree.traffic import MAX_MODEL_LEN, random_request, serve

pytestmark = pytest.mark.emulated

DEPTH, NODES = 4, 15
CRAMPED = {"block_size": 16, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 96}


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


def with_random_trees(build, generator):
    """Half of the trees stay the drafter's, since those are accepted to a greater depth."""

    def build_some(choices, trees, slots):
        drafts = build(choices, trees, slots)
        for request, slot in enumerate(slots):
            if not trees.is_chain[slot] and generator.random() < 0.5:
                trees.parents[slot], tokens = random_tree(generator)
                drafts[request] = tokens[1:]
        return drafts

    return build_some


@pytest.mark.parametrize(("builder", "drafter"), [("best-first", "dflash"), ("star", "standalone")])
def test_every_response_is_the_one_without_speculation(
    models, monkeypatch, pytestconfig, builder, drafter
):
    generator = random.Random(builder)
    prefix = generator.choices(range(VOCABULARY), k=32)
    requests = [random_request(generator, prefix) for _ in range(pytestconfig.option.requests)]
    build = with_random_trees(speculator._BUILDERS[builder], generator)
    monkeypatch.setitem(speculator._BUILDERS, builder, build)

    with engine(models.dense, max_model_len=MAX_MODEL_LEN) as plain:
        expected = serve(plain.llm.llm_engine, requests)
    setup = (models.dense, getattr(models, drafter), DEPTH, {"tree": builder, "nodes": NODES})
    with engine(*setup, max_model_len=MAX_MODEL_LEN, **CRAMPED) as tree:
        results = serve(tree.llm.llm_engine, requests)
        counts = tree.counters() | tree.llm.collective_rpc("take_counts")[0]
        cache = tree.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager

    seen = {name: counts[name] for name in ("side_branches", "mixed_steps", "preemptions")}
    print(f"FIGURE {builder}: {len(results)} responses, {seen}")
    assert len(results) == sum(not request.lifetime for request in requests)
    differences = {
        index: (requests[index], result, expected[index])
        for index, result in results.items()
        if result != pytest.approx(expected[index], abs=1e-3)
    }
    assert not differences, "\n".join(map(str, differences.items()))
    assert all(seen.values()), seen
    assert cache.usage == 0
