"""`StepTimer` measures each step in the scheduler's process, for `--nodes auto` to learn from."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ..batch import Plan, StepResult
from ..sizing.costs import Step, rounded


class TimedStep(NamedTuple):
    regime: int
    step: Step
    seconds: float
    tokens: int  # that its decoding requests gained
    prefills: int


class StepTimer:
    def __init__(self, requests: Mapping[str, Request]) -> None:
        self.requests = requests
        # The last step, with its decoding requests and the tokens that each had before it.
        self.last: tuple[TimedStep, list[tuple[Request, int]]] | None = None
        self.last_req_ids: set[str] = set()
        self.last_time = 0.0
        self.scheduled_at: float | None = None  # of the first step since the last result

    def start(self) -> None:
        self.scheduled_at = self.scheduled_at or time.perf_counter()

    def stop(self, step: SchedulerOutput, plan: Plan, result: StepResult) -> None:
        rows, now, start = step.num_scheduled_tokens, time.perf_counter(), self.last_time
        if self.last_req_ids.isdisjoint(rows):  # the engine may have been idle
            start = self.scheduled_at or start
        self.last_req_ids, self.last_time, self.scheduled_at = set(rows), now, None

        new = {each.req_id for each in step.scheduled_new_reqs}
        undrafted = rows.keys() - step.scheduled_spec_decode_tokens
        prefills = {name: rows[name] for name in undrafted if rows[name] > 1 or name in new}
        decoding = [self.requests[name] for name in rows.keys() - prefills if name in self.requests]
        nodes = plan.next_mean_nodes or plan.nodes
        context = rounded(sum(request.num_computed_tokens for request in decoding))
        sizes = (len(rows) - len(prefills), nodes, result.num_nodes, sum(prefills.values()))
        ran = Step(*sizes, context, plan.skips_drafter)
        timed = TimedStep(plan.regime, ran, now - start, 0, len(prefills))
        self.last = timed, [(request, request.num_output_tokens) for request in decoding]

    def take(self) -> tuple[TimedStep, dict[str, int]] | None:
        """A step is taken some time after `stop`, with the tokens that each request has gained."""
        if self.last is None:
            return None
        (timed, decoding), self.last = self.last, None
        gained = {each.request_id: each.num_output_tokens - before for each, before in decoding}
        return timed._replace(tokens=sum(gained.values())), gained
