"""DFlash after steps with no nodes."""

import contextlib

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
)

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
    assert (backlog.graph is not None) == backlog.states.is_cuda
    assert bool(backlog.layer_groups) == (drafter == "windowed_dflash")
    assert late_run.tokens == run.tokens
    states = late.keys() & always.keys()
    assert states and all(late[state] == always[state] for state in states)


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
