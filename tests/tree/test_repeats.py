"""A step that repeats the last one's batch gets the very inputs that vLLM would make for it."""

import dataclasses

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from graft.engine.state import RunnerState
from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.sizing.tally import count_drafts
from tests.engines import engine_with, random_prompts, runner_of, thorough
from tests.probe import trees_of
from tests.replays import replayed_graphs

SETUPS = {
    "truncated": ("moe", "dflash", {"tree": "best-first", "max_nodes": 7, "trunc": 0.1}),
    "hybrid path": ("qwen3_5_with_mtp", "qwen3_5_with_mtp", {"tree": "path"}),
}


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), value.tolist()
    return [plain(each) for each in value] if isinstance(value, tuple) else value


def inputs_of(runner, batch):
    slots = plain(runner.prepare_attn(batch))
    fields = {each.name: plain(getattr(batch, each.name)) for each in dataclasses.fields(batch)}
    return fields, slots, plain(runner.input_buffers.query_start_loc)


def compare_repeats(runner):
    """Each repeat follows scribbles on vLLM's buffers. The list gets its requests and rows."""
    repeats, prepare, compared = trees_of(runner).repeats, runner.prepare_inputs, []
    state, buffers = RunnerState.of(runner), runner.input_buffers

    def both(*step):
        for each in (buffers.query_start_loc, buffers.seq_lens, buffers.is_padding):
            each.fill_(1)
        batch = prepare(*step)
        if repeats.slots:
            found = inputs_of(runner, batch)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(state, "repeat_inputs", None)
                patch.setattr(state, "repeat_slots", None)
                assert found == inputs_of(runner, prepare(*step))
            compared.append((batch.num_reqs, batch.num_tokens))
        return batch

    runner.prepare_inputs = both
    return compared


@pytest.mark.emulated
@pytest.mark.parametrize("setup", ["truncated", thorough("hybrid path")])
def test_a_repeat_has_vllms_own_inputs_as_requests_and_sizes_come_and_go(
    models, monkeypatch, setup
):
    target, drafter, settings = SETUPS[setup]
    monkeypatch.setattr(Budget, "choose", lambda self, batch, cap: 3 if batch == 1 else 0)
    params = [SamplingParams(seed=n, max_tokens=n, ignore_eos=True) for n in (10, 20, 50, 12)]
    with (
        replayed_graphs(),
        engine_with(models, drafter, settings, 3, getattr(models, target), max_num_seqs=3) as tree,
    ):
        trees = trees_of(runner_of(tree))
        trees.end_warm_up()
        compared = compare_repeats(runner_of(tree))
        tree.generate(random_prompts(5, 14, 9, 3), params)
    assert {(3, 3), (1, 4)} <= set(compared)
    graphs = trees.step.graphs.graphs.items()
    assert {key[1][0] for key, graph in graphs if key[0] == "inputs" and graph.replays} >= {1, 3}


@pytest.mark.parametrize("seed", range(4))
def test_drafts_are_counted_as_vllm_counts_them(device, seed):
    torch.manual_seed(seed)
    nodes = (1, 7, 16, 63)[seed]
    drafts, slots = torch.randint(-1, 2, (9, nodes)), torch.randperm(9)[:5]
    rows = torch.randint(1, nodes + 2, (5,))
    starts = torch.cat([rows[:1] * 0, rows.cumsum(0)]).int()
    drafted, verified = count_drafts(*(each.to(device) for each in (drafts, slots, starts)))
    assert drafted.tolist() == (drafts[slots] >= 0).sum(1).tolist()
    assert verified.tolist() == drafted.cpu().minimum(rows - 1).tolist()
