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
        # The last step, with its decoding requests' tokens before it, and those requests.
        self.last: tuple[TimedStep, list[Request]] | None = None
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
        ran = Step(
            len(rows) - len(prefills), nodes, result.num_nodes, sum(prefills.values()), context
        )
        timed = TimedStep(plan.regime, ran, now - start, _generated(decoding), len(prefills))
        self.last = timed, decoding

    def take(self) -> TimedStep | None:
        """A step is taken some time after `stop`, once its requests have got their tokens."""
        if self.last is None:
            return None
        (timed, decoding), self.last = self.last, None
        return timed._replace(tokens=_generated(decoding) - timed.tokens)


def _generated(requests: list[Request]) -> int:
    return sum(request.num_output_tokens for request in requests)
