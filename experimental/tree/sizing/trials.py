"""Now and then a step tries a size that does not look best, in order to learn about it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .costs import load_of

# A size is open to doubt if it would be this much faster, were its time so many deviations lower.
_WORTH_A_TRIAL, _OPTIMISM_SIGMAS = 1.01, 1.5
_REACH = 2  # sizes above the best. One beyond could take many times as long as was thought.
_LEAST_LOSS = 0.05  # of a step, that a trial is taken to cost
_CLOSE = 0.9  # of the best speed, from which no speculation is tried like a neighbour
_REST = 6  # steps after a trial, by which time it has been learned from
# Of a trial of no speculation. It takes a few before the CPU and the GPU have found their new pace.
_PLAIN_STEPS = 8


@dataclass
class _Allowance:
    share: float  # of the time, that these trials may lose
    most: float  # steps of loss that can be saved up
    saved: float = math.inf
    trials: int = 0

    def earn(self, steps: float) -> None:
        self.saved = min(self.saved + steps, self.most)

    def spend(self, wanted: list[int], losses: np.ndarray) -> int:
        """The wanted sizes take turns."""
        trial, self.trials = wanted[self.trials % len(wanted)], self.trials + 1
        self.saved -= max(_LEAST_LOSS, losses[trial]) * (1 if trial else _PLAIN_STEPS)
        return trial


class Trials:
    def __init__(self) -> None:
        # Each doubling of the load has its own, so a new load starts with some saved up.
        self.by_load: dict[int, _Allowance] = defaultdict(lambda: _Allowance(0.004, most=3))
        self.for_neighbours = self.by_load[1]
        self.for_plain = _Allowance(share=0.001, most=40)  # gives `Payoff` its timings
        self.steps = self.last_trial = 0
        self.plain_until = 0  # the step at which a trial of no speculation ends
        self.plain_lead = 0.0  # seconds that it has saved

    def count_step(self, batch: int) -> None:
        self.steps += 1
        self.for_neighbours = self.by_load[load_of(batch)]
        for each in (self.for_neighbours, self.for_plain):
            each.earn(each.share)

    def refund(self, steps: float) -> None:
        """A trial lost that much less than was expected. So trials that win go on.

        The debt has a floor, since the steps of a size that the user has fixed look like trials.
        """
        own = self.for_neighbours
        floor = min(own.saved, -own.most)
        own.earn(steps)
        own.saved = max(own.saved, floor)

    def run_plain(self) -> None:
        self.plain_until, self.plain_lead = self.steps + _PLAIN_STEPS, 0.0
        self.last_trial = self.plain_until - 1

    def has_plain_won(self) -> bool:
        """A trial of no speculation ends here, and was faster than the best size was thought."""
        return self.steps == self.plain_until and self.plain_lead > 0

    def are_due(self) -> bool:
        has_rested = self.steps - self.last_trial >= _REST
        return has_rested and max(self.for_neighbours.saved, self.for_plain.saved) >= 0

    def are_quiet(self) -> bool:
        """No tree is about to be tried, and the last trial has long been learned from."""
        return self.for_neighbours.saved < 0 and self.steps - self.last_trial > 3 * _REST

    def pick(
        self,
        tokens: np.ndarray,
        times: np.ndarray,
        doubts: np.ndarray,
        best: int,
        wants_plain: bool,
    ) -> int:
        """The size to run is returned as an index. Each size has its tokens and its step's time."""
        speeds = tokens / times
        losses = times / times[best] - tokens / tokens[best]  # in steps of the best size
        # From 0 nodes, the most promising tree, since the smallest pays for the whole drafter too.
        # A smaller one then tells the drafter's cost from that of the rows.
        tree = int(speeds[1:].argmax()) + 1
        near = [best + 1, best - 1] if best else [tree, tree // 2 or tree + 1]
        near = [index for index in near if 0 < index < len(speeds)]
        near += [0] if best and speeds[0] > _CLOSE * speeds[best] else []
        hopes = (speeds * np.exp(_OPTIMISM_SIGMAS * doubts))[: best + _REACH + 1 if best else None]
        if hopes.max() > _WORTH_A_TRIAL * speeds[best]:
            near = [int(hopes.argmax())]
        plain = [0] if best and wants_plain else []
        for allowance, wanted in ((self.for_plain, plain), (self.for_neighbours, near)):
            if wanted and allowance.saved >= 0:
                trial = allowance.spend(wanted, losses)
                self.last_trial = self.steps
                if not trial:
                    self.run_plain()
                return trial
        return best
