"""Unequal trees in the graphs that are made for equal ones. Exact, in float32."""

from collections import Counter
from unittest import mock

import pytest
from transformers import AutoConfig
from vllm.config import CUDAGraphMode

from graft.experimental.tree.adapters.layers.attention import kind
from graft.experimental.tree.adapters.layers.mla import prefills
from graft.experimental.tree.sizing.budget import Budget
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    runner_of,
    thorough,
)
from tests.replays import replayed_graphs

pytestmark = pytest.mark.emulated

PROMPTS = random_prompts(3, 60, 9)  # three, so that a graph for four has padding


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("qwen3_5_with_mtp", "qwen3_5_with_mtp"),
        ("latent_with_mtp", "latent_with_mtp"),
        ("sparse_with_mtp", "sparse_with_mtp"),
        ("nemotron_h", "standalone"),
        thorough("lfm2", None),
        thorough("dense", "eagle3"),
    ],
)
def test_they_replay_a_graph_and_give_the_tokens_without_speculation(
    models, monkeypatch, target, drafter
):
    target, params = getattr(models, target), greedy(12, logprobs=2)
    with engine(target) as plain:
        expected = plain.generate(PROMPTS, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 7)
    settings = {"tree": "best-first", "max_nodes": 63}
    with (
        replayed_graphs() as replays,
        engine_with(models, drafter, settings, 3, target, max_num_seqs=4) as tree,
    ):
        run = tree.generate(PROMPTS, params)

    assert_same_logprobs(run, expected)
    assert run.counts["ragged_replays"] == run.counts["ragged_steps"] > 0
    rooms = {(name, graph.uniform_token_count, graph.max_query_len) for name, graph in replays}
    assert ("TargetGraphs", 8, 32) in rooms
    added = drafter == "standalone"
    assert not drafter or ("FirstPassGraphs", 8 + added, 32 + added) in rooms


@pytest.mark.parametrize(
    ("target", "drafter"), [("qwen3_5_with_mtp", "qwen3_5_with_mtp"), thorough("dense", "dflash")]
)
def test_trees_alone_get_a_graph_with_no_kernel_for_other_requests(
    models, monkeypatch, target, drafter
):
    target, params = getattr(models, target), [greedy(n, logprobs=2) for n in (3, 14, 8)]
    with engine(target) as plain:
        expected = plain.generate(PROMPTS, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 7)
    settings = {"tree": "best-first", "max_nodes": 63}
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE) as replays,
        engine_with(models, drafter, settings, 3, target, max_num_seqs=2) as tree,
        mock.patch.object(kind, "metadata_beside", wraps=kind.metadata_beside) as beside,
    ):
        run = tree.generate(PROMPTS, params)

    assert_same_logprobs(run, expected)
    graphs = [graph for name, graph in replays if name == "TargetGraphs"]
    shared = Counter(graph.max_query_len for graph in graphs if not graph.uniform_token_count)
    assert shared[64] > 0 and run.counts["mixed_steps"] > 0
    assert beside.call_count == shared[None] == run.counts["mixed_steps"] + 1  # and the first step


@pytest.mark.parametrize(
    ("drafter", "mode"),
    [
        ("latent_with_mtp", "FULL_AND_PIECEWISE"),
        thorough("latent_with_mtp", "FULL"),
        thorough("standalone", "FULL"),
    ],
)
def test_mla_shares_a_graph_only_with_a_prefill_that_is_small(models, monkeypatch, drafter, mode):
    """By default the large one gets pieces. A user who asks for whole graphs gets none of those."""
    target, params = models.latent_with_mtp, [greedy(n, logprobs=2) for n in (40, 9, 2, 2)]
    prompts = random_prompts(3, 4, 20, 60)  # the last two arrive beside a tree
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 1)
    heads = AutoConfig.from_pretrained(target).num_attention_heads
    monkeypatch.setattr(prefills, "_MOST_PAIRS", heads * 20 * 10)
    monkeypatch.setattr(prefills, "are_fast", lambda runner: True)
    settings = {"tree": "best-first", "max_nodes": 15}
    given = {"compilation_config": {"cudagraph_mode": mode}} if mode == "FULL" else {}
    with (
        replayed_graphs(CUDAGraphMode[mode]) as replays,
        engine_with(models, drafter, settings, 3, target, max_num_seqs=2, **given) as tree,
        mock.patch.object(
            graphs := runner_of(tree).cudagraph_manager, "run_pw_graph", wraps=graphs.run_pw_graph
        ) as pieces,
    ):
        run = tree.generate(prompts, params)

    assert pieces.call_count == (mode != "FULL")
    assert_same_logprobs(run, expected)
    assert (run.counts["mixed_steps"], run.counts["mixed_replays"]) == (2, 1)
    rooms = {(name, graph.uniform_token_count, graph.max_query_len) for name, graph in replays}
    assert {("TargetGraphs", 2, 8), ("TargetGraphs", None, None)} <= rooms
