"""`--nodes auto` starts from what the graphs took at boot."""

from types import SimpleNamespace

import pytest

from graft import emulator
from graft.experimental.tree.adapters.boot_timing import time_graphs
from graft.experimental.tree.adapters.scheduler import Planner
from graft.experimental.tree.sizing.budget import Budget
from graft.experimental.tree.sizing.costs import Graphs
from graft.experimental.tree.sizing.profile import Profile
from tests.engines import (
    budget_of,
    core_of,
    engine,
    engine_with,
    greedy,
    load_pair,
    random_prompts,
    thorough,
)

SIZES, GRAPHS = [0, 1, 3, 7, 15, 31, 63], Graphs(2048, 2048)
DENSE = {1: 6.0, 64: 6.3, 256: 8.0}
MOE = {1: 3.0, 2: 4.0, 8: 8.5, 64: 18.0, 256: 21.0}


def test_a_curve_never_falls_and_goes_on_as_it_ended():
    profile = Profile.of({1: 2.0, 2: 1.9, 4: 3.0}, {1: 0.5})
    assert [profile.target.at(rows) for rows in (1, 2, 3, 4, 8)] == [1, 1, 1.25, 1.5, 2.5]
    assert (profile.drafter.at(9), profile.unit) == (0.25, 0.002)


def test_before_any_step_a_moe_gets_a_smaller_tree_than_a_dense_model():
    budgets = [Budget(SIZES, GRAPHS, Profile.of(each, {1: 1.0}), 2048) for each in (DENSE, MOE)]
    for budget in budgets:
        budget.choose(1, 63)
    dense, moe = (budget.choice.nodes for budget in budgets)
    assert dense >= 31 and moe <= 1


@pytest.mark.parametrize("target", [thorough("qwen3_5_with_mtp"), thorough("latent_with_mtp")])
@pytest.mark.parametrize("tree", ["best-first", "path"])
def test_other_layers_take_a_timing_too(models, target, tree):
    with engine_with(models, target, {"tree": tree, "max_nodes": 3}, depth=3) as started:
        before = started.generate(random_prompts(9), greedy(6))
        started.llm.collective_rpc("graph_times", args=([1, 8, 32, 48, 64],))
        assert started.generate(random_prompts(9), greedy(6)).tokens == before.tokens


def test_timing_takes_only_whole_graphs_and_changes_no_answer(request):
    target, drafter, prompts, _ = load_pair(request.config.rootpath / "tests/pairs", "moe")
    with engine(target, drafter, settings={"tree": "best-first", "max_nodes": 3}) as moe:
        before = moe.generate(prompts[:1], greedy(3))
        ((by_rows, by_requests),) = moe.llm.collective_rpc("graph_times", args=([1, 8],))
        assert moe.generate(prompts[:1], greedy(3)).tokens == before.tokens
        assert [*by_rows] == [*by_requests] == ([] if emulator.requested() else [1, 8])
        if emulator.requested():
            scheduler = core_of(moe).scheduler
            Planner.of(scheduler).sizer.graphs = GRAPHS
            timed = lambda *args, **kwargs: [(MOE, {1: 1.0})]  # noqa: E731
            time_graphs(SimpleNamespace(scheduler=scheduler, collective_rpc=timed))
            assert budget_of(moe).costs.unit == pytest.approx(0.003)
