"""A step's small stages replay as graphs, with the same results."""

from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree import stage_graphs
from graft.experimental.tree.adapters.drafters import dflash
from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.stage_graphs import StageGraphs
from tests.engines import engine_with, greedy, random_prompts, runner_of, thorough
from tests.probe import trees_of
from tests.replays import replayed_graphs

SETUPS = {
    "dflash": ("dense", "dflash", {"tree": "best-first", "max_nodes": 15}),
    "hybrid": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", {"tree": "best-first", "max_nodes": 15}),
    "pools": ("glm_flash_with_mtp", "glm_flash_with_mtp", {"tree": "auto", "max_nodes": 15}),
    "truncated star": ("moe", "dflash", {"tree": "star", "nodes": 6, "trunc": 0.1}),
    "branches": ("dense", "standalone", {"tree": "branches", "width": 2}),
}


def waves():
    """Each wave has the last one's shape, and other seeds, temperatures, filters and grammars."""
    regexes = ("[abc]{99}", "(ab|ba){40}")
    grammars = [{"structured_outputs": StructuredOutputsParams(regex=each)} for each in regexes]
    for wave, options in enumerate([{}, {"top_k": 5}, *grammars]):
        common = options | {"max_tokens": 14, "ignore_eos": True}
        params = [
            SamplingParams(seed=wave + t, temperature=(wave + t) % 2, **common) for t in (0, 1)
        ]
        yield random_prompts(3 + wave, 9 - wave), params


def with_logits_in_one_place(drafter):
    """A GPU's allocator gives much the same address in each step, and the CPU's does not."""
    compute, buffer = drafter.compute_draft_logits, torch.empty(64, drafter.vocab_size)
    drafter.compute_draft_logits = lambda states, step: buffer[: len(states)].copy_(
        compute(states, step)
    )


@pytest.mark.emulated
@pytest.mark.parametrize("setup", [each if each == "dflash" else thorough(each) for each in SETUPS])
def test_a_replay_sees_each_new_requests_seed_settings_and_grammar(models, monkeypatch, setup):
    target, drafter, settings = SETUPS[setup]
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    monkeypatch.setattr(dflash, "_FREE_ROWS", 1)
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # so that the same sketches collide

    options = {"max_num_seqs": 2, "language_model_only": setup == "pools"}

    def serve(is_captured):
        with (
            replayed_graphs(),
            engine_with(models, drafter, settings, 3, getattr(models, target), **options) as tree,
        ):
            core = tree.llm.llm_engine.engine_core.engine_core
            core.scheduler.structured_output_manager.allowance.seconds = lambda: float("inf")
            core.scheduler.structured_output_manager._use_async_grammar_compilation = False
            trees, drafts = trees_of(runner_of(tree)), []
            with_logits_in_one_place(trees.drafter)
            trees.step.broadcast = lambda new, *unused: drafts.append(new.tolist()) or new
            if is_captured:
                trees.end_warm_up()
            tokens = [tree.generate(*wave).tokens for wave in waves()]
            counts = trees.step.counts.read()
        return (tokens, drafts, counts), trees.step.graphs.graphs

    (expected, _), (found, graphs) = serve(False), serve(True)
    assert found == expected
    replayed = {name for (name, *_), graph in graphs.items() if graph.replays > 2}
    assert replayed == {"commit", "build"} | ({"choices"} if setup == "dflash" else set())


@pytest.mark.emulated
def test_the_stages_get_graphs_with_vllms_warm_up_turned_off(models):
    options = {"max_num_seqs": 1, "kernel_config": {"enable_jit_warmup": False}}
    settings = {"tree": "best-first", "nodes": 1}
    with replayed_graphs(), engine_with(models, None, settings, **options) as tree:
        tree.generate(random_prompts(3), greedy(10))
        assert {"commit", "build"} <= set(tree.llm.collective_rpc("captured_stages")[0])


def test_only_a_key_that_recurs_is_captured_and_the_oldest_graph_makes_room(monkeypatch):
    monkeypatch.setattr(stage_graphs, "_MOST_GRAPHS", 2)
    graphs = StageGraphs()
    assert [graphs.run(lambda: "eager", "a") for _ in range(9)] == ["eager"] * 9
    graphs.recorder = SimpleNamespace(capture=lambda stage: lambda: "replayed")
    for key in "abc":
        assert [graphs.run(lambda: "eager", key) for _ in range(4)] == ["eager"] * 2 + [
            "replayed"
        ] * 2
    assert [graphs.run(lambda: "eager", key) for key in "abc"] == ["eager", "replayed", "replayed"]
