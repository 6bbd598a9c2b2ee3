"""`Payoff` estimates how long the delivered tokens would have taken with no speculation.

It rests on steps without speculation that were timed at about the same load. `Costs` only scales
those to other numbers of requests and to prefills, since it knows little of steps that seldom run.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np

from .costs import Costs, Step, load_of

Steps = Sequence[Step]

_STEPS = 8  # that are estimated together
_TIMINGS = 3  # kept for each doubling of the load: one trial's
_STEADY_STEPS, _STEADY_SPREAD = 24, 1
_FRESH_STEPS = 10_000
_FRESH_AFTER_A_CHANGE = 300


class Payoff:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.seconds = self.plain_seconds = 0.0  # since boot: as measured, and as estimated
        self.waiting: list[tuple[Step, float, float]] = []
        self.recent: deque[tuple[Step, float]] = deque(maxlen=3)
        self.timings: dict[int, deque[tuple[Step, float]]] = {}  # of plain steps, by load
        self.timed_at: dict[int, tuple[int, int]] = {}  # by load: `steps`, and `Costs.changes`
        self.loads: deque[float] = deque(maxlen=_STEADY_STEPS)  # in doublings of the requests
        self.steps = 0

    def wants_timing(self, requests: int) -> bool:
        if max(self.loads, default=0) - min(self.loads, default=0) > _STEADY_SPREAD:
            return False  # a load that only passes by is not worth a trial
        if load_of(requests) not in self.timed_at:
            return True
        steps, changes = self.timed_at[load_of(requests)]
        is_same = changes == self.costs.changes
        return self.steps - steps > (_FRESH_STEPS if is_same else _FRESH_AFTER_A_CHANGE)

    def observe(self, step: Step, seconds: float, tokens: float) -> None:
        self.steps += 1
        self.loads.append(math.log2(max(step.requests + (step.prefill > 0), 1)))
        self._keep_timing(step, seconds)
        self.waiting.append((step, seconds, tokens))
        if len(self.waiting) == _STEPS:
            steps, times, gained = zip(*self.waiting, strict=True)
            self.waiting = []
            took = sum(times)
            is_plain = all(each.is_plain for each in steps)
            plain = took if is_plain else self._estimate(steps, took, gained)
            if plain:
                self.seconds += took
                self.plain_seconds += plain

    def _keep_timing(self, step: Step, seconds: float) -> None:
        """Steps overlap, so only one between two that are much like it shows its own time."""
        self.recent.append((step, seconds))
        if sum(each.is_plain and each.prefill < each.requests for each, _ in self.recent) == 3:
            middle = self.recent[1]
            load = load_of(middle[0].requests)
            self.timings.setdefault(load, deque(maxlen=_TIMINGS)).append(middle)
            self.timed_at[load] = self.steps, self.costs.changes

    def _estimate(self, steps: Steps, seconds: float, gained: tuple[float, ...]) -> float | None:
        timings = self.timings.get(load_of(statistics.fmean(step.requests for step in steps)))
        if not timings:
            return None
        timed, their_seconds = zip(*timings, strict=True)
        unit = statistics.median((np.array(their_seconds) / self._times(timed)).tolist())
        decodes = self._times([each._replace(nodes=0, drafts=0, prefill=0) for each in steps])
        counts = np.array(gained) / [each.requests or math.inf for each in steps]
        # What a prefill adds is much the same beside trees, so these steps give its unit.
        whole = self._times([each._replace(nodes=0, drafts=0) for each in steps])
        prefills = whole - decodes * [each.requests > 0 for each in steps]
        return float(unit * counts @ decodes + seconds * prefills.sum() / self._times(steps).sum())

    def _times(self, steps: Steps) -> np.ndarray:
        return self.costs.times(self.costs.terms(steps))
