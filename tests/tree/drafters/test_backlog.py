"""DFlash after steps with no nodes."""

import pytest

from tests.engines import engine_with, greedy, proposals, random_prompts


@pytest.mark.parametrize("drafter", ["dflash", "dflash2"])
def test_it_takes_in_many_steps_at_once_and_then_drafts_the_same(models, drafter, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    prompts, params = random_prompts(3, 12), [greedy(4), greedy(13)]
    settings = {"tree": "best-first", "max_nodes": 7, "scores": "drafter"}
    with engine_with(models, drafter, settings) as tree:
        core = tree.llm.llm_engine.engine_core.engine_core
        backlog = core.model_executor.driver_worker.model_runner.speculator.backlog
        catch_up, rows = backlog.catch_up, []
        backlog.catch_up = lambda drafter: (rows.append(backlog.rows), catch_up(drafter))
        budget, sizes = core.scheduler.dynamic_sd_lookup.budget, iter([0] * 9)
        budget.choose = lambda batch, cap: next(sizes, 7)
        late_run, late = proposals(tree, prompts, params)
        run, always = proposals(tree, prompts, params)

    # The prompts, both requests' steps, and the longer one's.
    assert [each for each in rows if each] == [15, 2 * 3, 5]
    assert (backlog.graph is not None) == backlog.states.is_cuda
    assert late_run.tokens == run.tokens
    states = late.keys() & always.keys()
    assert states and all(late[state] == always[state] for state in states)
