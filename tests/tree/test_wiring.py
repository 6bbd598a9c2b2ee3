"""The trees join vLLM at boot, and a step's values say what it does."""

from unittest import mock

import pytest
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams

from graft.engine.state import RunnerState
from graft.experimental.tree.adapters import parts
from graft.experimental.tree.sizing.budget import Budget
from graft.experiments import StepHooks
from graft.patcher.patch import shipped_patches
from tests.engines import (
    assert_same_logprobs,
    core_of,
    engine,
    engine_with,
    greedy,
    random_prompts,
    runner_of,
)
from tests.probe import trees_of
from tests.replays import replayed_graphs
from tests.tree.traffic import WITHOUT_A, constrained

pytestmark = pytest.mark.emulated

AUTO = {"tree": "best-first", "max_nodes": 15}
PROMPTS = random_prompts(3, 9, 70)  # in short steps, the last is prefilled beside trees


def is_ours(value):
    return type(getattr(value, "__self__", value)).__module__.startswith("graft.")


def ours_in(core, runner):
    """Our objects and methods among vLLM's attributes, by owner and name, but for the state."""
    groups = [group for each in runner.attn_groups for group in each]
    owners = [core, core.scheduler, runner, runner.sampler, runner.model_state]
    found = {(id(owner), name): each for owner in owners for name, each in vars(owner).items()}
    found |= {(id(group), "attn_groups"): group.get_metadata_builder() for group in groups}
    return {
        place: id(each) for place, each in found.items() if is_ours(each) and "graft" not in place
    }


class Watcher(StepHooks):
    def __init__(self, started, look):
        self.look, self.seen = look, []
        RunnerState.of(runner_of(started)).steps.append(self)

    def before_forward(self, batch, slot_mappings):
        self.seen.append(self.look(batch))

    def after_sample(self, batch, *unused):
        self.seen.append(self.look(batch))


def test_a_patch_installs_each_of_our_objects_and_no_step_moves_one(models, monkeypatch):
    sizes = iter([3, 0, 3, 15, 3, 1] * 9)
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(sizes))
    options = constrained(models) | {"max_num_batched_tokens": 65}
    with engine_with(models, "standalone", AUTO, target=models.lfm2, **options) as tree:
        core, runner = core_of(tree), runner_of(tree)
        trees, at_boot = trees_of(runner), ours_in(core, runner)

        def look(batch):
            addresses = [each.data_ptr() for each in trees.batch if isinstance(each, Tensor)]
            return ours_in(core, runner), addresses

        watcher = Watcher(tree, look)
        bound = greedy(8, structured_outputs=StructuredOutputsParams(**WITHOUT_A))
        counts = tree.generate(PROMPTS, [bound, greedy(8), greedy(8)]).counts

    assert counts["mixed_steps"] > 0 and len(counts["sizes"]) > 1
    assert watcher.seen == [(at_boot, watcher.seen[0][1])] * len(watcher.seen)
    assert len(watcher.seen[0][1]) == 10
    replaced = {name for _, name in at_boot} - {"speculator"}  # which is a plugin point
    assert replaced == {*parts.PARTS, "structured_output_manager"}
    assert {f"replace_{name}" for name in replaced} <= shipped_patches().keys()


def test_the_sizer_learns_from_the_rows_that_ran(models, monkeypatch):
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    monkeypatch.setattr(Budget, "observe", observe := mock.Mock())
    with engine_with(models, "dflash", AUTO) as tree:
        trees = trees_of(runner_of(tree))
        trees.limits = trees.limits._replace(max_logits=9)  # three roots, and two nodes for each
        watcher = Watcher(tree, lambda batch: batch.num_draft_tokens)
        tree.generate(PROMPTS, greedy(8))
    learned = [call.args[0].drafts for call in observe.call_args_list]
    assert learned[:4] == [0, 9, 9, 6] and learned == watcher.seen[::2][: len(learned)]


@pytest.mark.parametrize("drafter", ["dflash", "eagle3"])
def test_a_graph_for_any_batch_is_captured_with_its_own_layout(models, monkeypatch, drafter):
    params = greedy(8, logprobs=2)
    with engine(models.dense) as plain:
        expected = plain.generate(PROMPTS, params)
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE) as replays,
        engine_with(models, drafter, AUTO, 3, **options) as tree,
    ):
        run = tree.generate(PROMPTS, params)

    assert_same_logprobs(run, expected)
    assert run.counts["mixed_replays"] == run.counts["mixed_steps"] > 0
    assert run.counts["graph_replays"] > run.counts["tree_steps"] > 0
    assert {graph.uniform_token_count for name, graph in replays if name == "TargetGraphs"} >= {
        None
    }
