"""DFlash after steps with no nodes."""

import contextlib
from unittest import mock

import pytest

from tests.engines import (
    assert_same_logprobs,
    budget_of,
    engine,
    engine_with,
    greedy,
    proposals,
    random_prompts,
    runner_of,
    thorough,
)
from tests.probe import trees_of
from tests.replays import replayed_graphs

SETTINGS = {"tree": "best-first", "max_nodes": 7, "scores": "drafter"}


def start_idle(tree, steps):
    sizes = iter([0] * steps)
    budget_of(tree).choose = lambda batch, cap: next(sizes, 7)


@contextlib.contextmanager
def idle_at_first(steps, models, drafter, target, **arguments):
    """An engine whose first steps have no nodes, its backlog, and the rows of each catch-up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        with engine_with(models, drafter, SETTINGS, target=target, **arguments) as tree:
            backlog = runner_of(tree).speculator.backlog
            catch_up, rows = backlog.catch_up, []
            backlog.catch_up = lambda drafter: (rows.append(backlog.rows), catch_up(drafter))
            start_idle(tree, steps)
            yield tree, backlog, rows


@pytest.mark.parametrize(
    ("drafter", "target"),
    [("dflash", "dense"), ("dflash2", "dense"), ("windowed_dflash", "qwen3_5_with_mtp")],
)
def test_it_takes_in_many_steps_at_once_and_then_drafts_the_same(models, drafter, target):
    prompts, params = random_prompts(3, 12), [greedy(4), greedy(13)]
    with idle_at_first(9, models, drafter, getattr(models, target)) as (tree, backlog, rows):
        late_run, late = proposals(tree, prompts, params)
        # The same steps, since a tree would round the target's sums in another way.
        runner_of(tree).speculator.can_defer = False
        start_idle(tree, 9)
        run, always = proposals(tree, prompts, params)

    # The prompts, both requests' steps, and the longer one's.
    assert [each for each in rows if each] == [15, 2 * 3, 5]
    assert bool(backlog.graphs) == backlog.states.is_cuda
    assert bool(backlog.layer_groups) == (drafter == "windowed_dflash")
    assert late_run.tokens == run.tokens
    states = late.keys() & always.keys()
    assert states and all(late[state] == always[state] for state in states)


@pytest.mark.emulated
@pytest.mark.parametrize("drafter", ["dflash", thorough(None)])
def test_steps_with_no_nodes_skip_the_drafter_replay_one_graph_and_leave_no_drafts(models, drafter):
    prompts, sizes = random_prompts(3, 12), [3, 3, *[0] * 9, 3, 3]
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, greedy(18))
    settings, found = {"tree": "best-first", "max_nodes": 3}, []
    for may_skip in (True, False):
        with replayed_graphs(), engine_with(models, drafter, settings, max_num_seqs=2) as tree:
            runner, left, stale = runner_of(tree), iter(sizes), []
            trees_of(runner).end_warm_up()
            if not may_skip:
                runner.speculator.put_off = lambda *step: False

            def choose(batch, cap, left=left, stale=stale, states=runner.req_states):
                stale.append(int(states.draft_tokens.max()))
                return next(left, 3)

            budget_of(tree).choose = choose
            with mock.patch.object(
                runner.speculator, "propose", wraps=runner.speculator.propose
            ) as m:
                run, drafts = proposals(tree, prompts, greedy(18))
        assert run.tokens == expected.tokens and stale[3:12] == [-1] * 9
        graphs = trees_of(runner).step.graphs.graphs
        replays = sum(graph.replays for (name, *_), graph in graphs.items() if name == "backlog")
        found.append((m.call_count, replays, drafts))
    (calls, replays, drafts), (all_calls, _, all_drafts) = found
    assert calls == all_calls - 8 and drafts == all_drafts != {}
    assert replays == (5 if drafter else 0)


@pytest.mark.emulated
def test_a_late_write_spares_the_next_owner_of_the_block(models):
    """Blocks are so few that those of the drafter soon hold another request's recurrent state."""
    target, prompts = models.qwen3_5_with_mtp, random_prompts(70, 9, 66, 5, 14, 7)
    params = [greedy(tokens, logprobs=2) for tokens in (4, 9, 3, 12, 5, 6)]
    with engine(target) as plain:
        expected = plain.generate(prompts, params)
    cramped = {"max_model_len": 96, "num_gpu_blocks_override": 8, "enable_prefix_caching": False}
    cramped["async_scheduling"] = False  # so that the blocks are reused in the very next step
    with idle_at_first(1000, models, "dflash", target, **cramped) as (tree, _, rows):
        assert_same_logprobs(tree.generate(prompts, params), expected)
    assert sum(each > 1 for each in rows) > len(prompts)


def test_it_saves_nothing_up_where_a_short_window_frees_its_blocks(models):
    with idle_at_first(1000, models, "short_windowed_dflash", models.dense) as (tree, _, rows):
        tree.generate(random_prompts(3), greedy(6))
    assert rows and not any(rows)
