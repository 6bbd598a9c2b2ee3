"""Two ranks of a MoE step together, so an idle one runs dummy batches beside the other's trees."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from vllm import SamplingParams

from graft import hooks
from graft.engine import data_parallel
from graft.engine.state import SchedulerState
from graft.engine.watcher import POLL_SECONDS
from tests.engines import control, core_of, engine, greedy, random_prompts, runner_of, thorough
from tests.servers import server

pytestmark = pytest.mark.emulated

REQUESTS = [{"seed": 1, "max_tokens": 14}, {"seed": 2, "max_tokens": 5}]


@pytest.fixture(scope="module")
def expected(models):
    with engine(models.moe) as plain:
        params = [SamplingParams(**each, ignore_eos=True) for each in REQUESTS]
        return [each.text for each in plain.generate(["abc"] * 2, params).outputs]


def served(ranks, expected):
    """Each rank answers one request. The result is each one's drafts a step, if it drafted."""

    def counts():
        names = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_draft_tokens_total")
        return np.array([[ranks.metric(name, engine=rank) for name in names] for rank in "01"])

    before = counts()
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda options: ranks.chat(**options), REQUESTS)
    assert [each["choices"][0]["message"]["content"] for each in answers] == expected
    return [drafts / steps if steps else None for steps, drafts in counts() - before]


@pytest.mark.parametrize("drafter", ["dflash", thorough("moe")])
def test_two_ranks_follow_the_control_file_and_answer_as_one_engine_without_speculation(
    models, tmp_path, expected, drafter
):
    flags = ["--drafter", getattr(models, drafter), "--tree", "best-first", "--max-nodes", "15"]
    flags += ["--trunc", "0", "--live", "5", "--control", str(path := tmp_path / "control.yaml")]
    flags += ["--data-parallel-size", "2", "--api-server-count", "1", "--dp-sync-interval", "2"]
    with server(tmp_path, models.moe, *flags) as ranks:
        assert any(served(ranks, expected))
        for nodes in (0, 15):
            control(path, f"nodes {nodes}")
            time.sleep(2 * POLL_SECONDS)  # the status file speaks for one rank
            assert served(ranks, expected) == [nodes or None] * 2
        assert ranks.metric("graft:dead_drafts_total") > 0


def test_every_rank_takes_the_size_that_the_busiest_picks(models):
    with engine(models.dense, settings={"tree": "best-first"}) as started:
        planner = SchedulerState.of(core_of(started).scheduler).sync_ranks.__self__
        planner.is_in_step = True
        for nodes in (3, 0, 7):
            planner.sync_ranks(lambda own, nodes=nodes: [own, [9, nodes], [2, 31]])
            run = started.generate(random_prompts(5), greedy(6))
            assert run.counts["draft_tokens"] == nodes * run.counts["drafts"]
            assert bool(run.counts["drafts"]) == bool(nodes)


def test_an_idle_rank_runs_the_rows_of_the_agreed_size(models, monkeypatch):
    with engine(models.dense, models.dflash, 3, {"tree": "best-first"}) as started:
        core, runner = core_of(started), runner_of(started)
        SchedulerState.of(core.scheduler).sync_ranks.__self__.is_in_step = True
        core.step_counter = core.dp_sync_interval = 1
        monkeypatch.setattr(runner, "execute_model", ran := mock.Mock(wraps=runner.execute_model))

        def idle_batch():
            core.execute_dummy_batch()
            return [*ran.call_args.args[0].num_scheduled_tokens.values()]

        assert idle_batch() == [64]
        for nodes in (7, 0, 3):
            monkeypatch.setattr(data_parallel, "gather", lambda _, own, n=nodes: [own, [9, n]])
            hooks.sync_ranks(core)
            assert idle_batch() == [nodes + 1]
        started.generate(random_prompts(5), greedy(6))
        assert idle_batch() == [4]
