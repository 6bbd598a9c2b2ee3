"""Connects `Budget` to vLLM's scheduler: supplies each step's tree size, and times the steps."""

import time
from typing import Any, NamedTuple

from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from graft.engine.state import SchedulerState, StepState
from graft.settings import CHAIN, Settings

from ..config import shape_of
from . import IS_RAGGED, MEAN_NODES, room_for
from .budget import Budget
from .costs import Graphs, Step


class _Timed(NamedTuple):
    """A finished step, whose tokens the scheduler has yet to give to its requests."""

    step: Step
    seconds: float
    prefills: int
    decoding: list[Request]
    tokens_before: int


class Pacer:
    """Replaces the scheduler's table of drafts by batch size, so it is indexed like a list."""

    def __init__(self, scheduler: Scheduler, boot: Settings) -> None:
        config, in_a_step = scheduler.vllm_config, scheduler.max_num_scheduled_tokens
        self.shape, compilation = shape_of(config.speculative_config), config.compilation_config
        graphs = Graphs(decode_cudagraph_capture_max_tokens(compilation), 0)
        if compilation.cudagraph_mode.mixed_mode():
            graphs = graphs._replace(mixed=compilation.max_prefill_cudagraph_capture_tokens or 0)
        max_rows = min(graphs.decode or in_a_step, in_a_step)
        self.budget = Budget(self.shape.sizes, max_rows, self.shape.depth > 0, graphs)
        state = SchedulerState.of(scheduler)
        self.boot, self.watcher, self.totals = boot, state.control, state.reports
        self.requests, self.in_a_step = scheduler.requests, in_a_step
        self.mean: int | None = None  # of the step being scheduled, if its trees may be unequal
        self.last_mean: int | None = None  # of the last step with a result
        self.last: _Timed | None = None
        self.last_requests: set[str] = set()
        self.last_time = 0.0
        self.scheduled_at: float | None = None  # of the first step since the last result

    def __getitem__(self, batch: int) -> int:
        self.scheduled_at = self.scheduled_at or time.perf_counter()
        self.mean = None
        settings = self.watcher.settings if self.watcher else self.boot
        if isinstance(settings.nodes, int):
            return settings.nodes
        assert settings.max_nodes is not None
        if settings.nodes == CHAIN:
            return min(self.shape.chain_nodes, settings.max_nodes)
        nodes = self.budget.choose(batch, settings.max_nodes)
        # vLLM's scheduler counts all the room as used, so half of a step is left for prefills.
        room = min(settings.max_nodes, room_for(nodes), self.in_a_step // (2 * batch) - 1)
        if batch > 1 and 0 < nodes < room and self.totals.get(IS_RAGGED):
            self.mean = nodes
            return room
        return nodes

    def stamp(self, step: SchedulerOutput) -> None:
        if self.mean and step.num_scheduled_tokens:
            StepState.of(step).notes[MEAN_NODES] = self.mean

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        if self.last:
            self._record(self.last)
            self.last = None
        rows = step.num_scheduled_tokens
        if not rows:
            return
        if "tree" in reports:
            self.budget.gains.observe(*reports["tree"])
        now, start = time.perf_counter(), self.last_time
        if self.last_requests.isdisjoint(rows):  # the engine may have been idle
            start = self.scheduled_at or start
        self.last = self._timed(step, now - start)
        self.last_requests, self.last_time, self.scheduled_at = set(rows), now, None

    def _timed(self, step: SchedulerOutput, seconds: float) -> _Timed:
        rows, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        new = {each.req_id for each in step.scheduled_new_reqs}
        undrafted = rows.keys() - drafts
        prefills = {name: rows[name] for name in undrafted if rows[name] > 1 or name in new}
        count, prefill = len(rows) - len(prefills), sum(prefills.values())
        draft_rows = step.total_num_scheduled_tokens - prefill - count
        decoding = [self.requests[name] for name in rows.keys() - prefills if name in self.requests]
        if self.last_mean:
            draft_rows = min(draft_rows, self.last_mean * len(drafts))
        self.last_mean = StepState.of(step).notes.get(MEAN_NODES)
        nodes = self.last_mean or step.num_spec_tokens_to_schedule
        shape = Step(count, nodes, draft_rows, prefill)
        return _Timed(shape, seconds, len(prefills), decoding, _generated(decoding))

    def _record(self, timed: _Timed) -> None:
        tokens = _generated(timed.decoding) - timed.tokens_before
        self.budget.observe(timed.step, timed.seconds, tokens, timed.prefills)
        payoff = self.budget.payoff
        self.totals.update(step_seconds=payoff.seconds, plain_step_seconds=payoff.plain_seconds)


def _generated(requests: list[Request]) -> int:
    return sum(request.num_output_tokens for request in requests)
