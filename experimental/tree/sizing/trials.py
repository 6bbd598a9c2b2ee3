"""Decides when a step tries a size that does not look best, in order to learn about it."""

import math
from dataclasses import dataclass

import numpy as np

_PLAIN_DOUBT = 0.05  # no speculation is open to doubt beyond this, since `Payoff` needs its time
# A size is open to doubt if it would win by this share, were its time so many deviations lower.
_WORTH_A_TRIAL, _HOPE = 0.01, 1.5
_LEAST_LOSS = 0.05  # of a step, that a trial is taken to cost
_REST = 6  # steps after a trial, by which time it has been learned from


@dataclass
class _Allowance:
    share: float  # of the time, that these trials may lose
    most: float  # steps of loss that can be saved up
    saved: float = math.inf
    trials: int = 0

    def earn(self) -> None:
        self.saved = min(self.saved + self.share, self.most)

    def spend(self, wanted: list[int], speeds: np.ndarray) -> int:
        """The wanted sizes take turns."""
        trial, self.trials = wanted[self.trials % len(wanted)], self.trials + 1
        self.saved -= max(_LEAST_LOSS, -math.expm1(speeds[trial]))
        return trial


class Trials:
    def __init__(self) -> None:
        self.for_doubts = _Allowance(share=0.002, most=8)  # saved up for a boot or a new load
        self.routine = _Allowance(share=0.004, most=0)  # notices what the models do not expect
        self.steps = self.last_trial = 0

    def count_step(self) -> None:
        self.steps += 1
        self.for_doubts.earn()
        self.routine.earn()

    def are_due(self) -> bool:
        has_rested = self.steps - self.last_trial >= _REST
        return has_rested and max(self.for_doubts.saved, self.routine.saved) >= 0

    def pick(self, speeds: np.ndarray, doubts: np.ndarray, best: int) -> int:
        """The size to run, as an index. `speeds` are logarithms, with 0 for the best."""
        hopes = speeds + _HOPE * doubts
        doubtful = [int(hopes.argmax())] if hopes.max() > _WORTH_A_TRIAL else []
        # This doubt may never end, so it leaves half of the savings for the choice itself.
        if doubts[0] > _PLAIN_DOUBT and self.for_doubts.saved > self.for_doubts.most / 2:
            doubtful.append(0)
        # From 0 nodes, the most promising tree: the smallest pays for the whole drafter too.
        near = [best + 1, best - 1, 0] if best else [int(speeds[1:].argmax()) + 1]
        near = [index for index in near if index < len(speeds)]
        for allowance, wanted in ((self.routine, near), (self.for_doubts, doubtful)):
            if wanted and allowance.saved >= 0:
                self.last_trial = self.steps
                return allowance.spend(wanted, speeds)
        return best
