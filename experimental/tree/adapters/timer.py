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
        # The last step, less the tokens that its drafted requests had, and those requests.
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

        prefills, cached = _prefills(step), step.scheduled_cached_reqs
        context = sum(cached.num_computed_tokens)
        if prefills:
            contexts = zip(cached.req_ids, cached.num_computed_tokens, strict=True)
            context -= sum(tokens for name, tokens in contexts if name in prefills)
        nodes, count = plan.next_mean_nodes or plan.nodes, len(rows) - len(prefills)
        ran = Step(count, nodes, result.num_nodes, sum(prefills.values()), rounded(context))
        # A request with no drafts gains one token. Counting hundreds of them would slow the step.
        names = step.scheduled_spec_decode_tokens
        drafted = [self.requests[name] for name in names if name in self.requests]
        gained = count - len(names) - _generated(drafted)
        self.last = TimedStep(plan.regime, ran, now - start, gained, len(prefills)), drafted

    def take(self) -> TimedStep | None:
        """A step is taken some time after `stop`, once its requests have got their tokens."""
        if self.last is None:
            return None
        (timed, drafted), self.last = self.last, None
        return timed._replace(tokens=timed.tokens + _generated(drafted))


def _prefills(step: SchedulerOutput) -> dict[str, int]:
    rows, new = step.num_scheduled_tokens, {each.req_id for each in step.scheduled_new_reqs}
    if step.total_num_scheduled_tokens == len(rows) and not new:
        return {}
    undrafted = rows.keys() - step.scheduled_spec_decode_tokens
    return {name: rows[name] for name in undrafted if rows[name] > 1 or name in new}


def _generated(requests: list[Request]) -> int:
    return sum(request.num_output_tokens for request in requests)
