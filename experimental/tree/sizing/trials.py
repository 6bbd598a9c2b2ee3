"""Now and then a step tries a size that does not look best, in order to learn about it."""

import math
from dataclasses import dataclass

import numpy as np

# A size is open to doubt if it would win by this share, were its time so many deviations lower.
_WORTH_A_TRIAL, _OPTIMISM_SIGMAS = 0.01, 1.5
_LEAST_LOSS = 0.05  # of a step, that a trial is taken to cost
_CLOSE = -0.1  # a speed's logarithm, from which no speculation gets routine trials
_CHEAP = -0.3  # and from which its trials may use up what is saved for them
_REACH = 2  # sizes above the best. One beyond could take many times as long as was thought.
_REST = 6  # steps after a trial, by which time it has been learned from
# Of a trial of no speculation. It takes a few before the CPU and the GPU have found their new pace.
_PLAIN_STEPS = 8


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
        self.saved -= max(_LEAST_LOSS, -math.expm1(speeds[trial])) * (1 if trial else _PLAIN_STEPS)
        return trial


class Trials:
    def __init__(self) -> None:
        self.for_doubts = _Allowance(share=0.002, most=8)  # saved up for a boot or a new load
        self.routine = _Allowance(share=0.004, most=0)  # notices what the models do not expect
        self.for_plain = _Allowance(share=0.001, most=40)  # also gives `Payoff` its timings
        self.steps = self.last_trial = 0
        self.plain_until = 0  # the step at which a trial of no speculation ends

    def count_step(self) -> None:
        self.steps += 1
        self.for_doubts.earn()
        self.routine.earn()
        self.for_plain.earn()

    def are_due(self) -> bool:
        has_rested = self.steps - self.last_trial >= _REST
        allowances = (self.for_doubts, self.routine, self.for_plain)
        return has_rested and any(each.saved >= 0 for each in allowances)

    def pick(
        self, speeds: np.ndarray, doubts: np.ndarray, best: int, wants_plain: bool = False
    ) -> int:
        """The size to run is returned as an index. `speeds` are logarithms, with 0 for the best."""
        upper_bounds = (speeds + _OPTIMISM_SIGMAS * doubts)[: best + _REACH + 1 if best else None]
        doubtful = [int(upper_bounds.argmax())] if upper_bounds.max() > _WORTH_A_TRIAL else []
        # From 0 nodes, the most promising tree, since the smallest pays for the whole drafter too.
        # A smaller one then tells the drafter's cost from that of the rows.
        tree = int(speeds[1:].argmax()) + 1
        near = [best + 1, best - 1] if best else [tree, tree // 2 or tree + 1]
        near = [index for index in near if 0 < index < len(speeds)]
        near += [0] if best and speeds[0] > _CLOSE else []
        # Where it loses much, its long trials would leave nothing for the other sizes.
        has_spare = self.for_plain.saved > self.for_plain.most / 2 or speeds[0] > _CHEAP
        may_doubt = upper_bounds[0] > _WORTH_A_TRIAL and has_spare
        plain = [0] if best and (wants_plain or may_doubt) else []
        doubtful = [index for index in doubtful if index]
        turns = ((self.for_plain, plain), (self.routine, near), (self.for_doubts, doubtful))
        for allowance, wanted in turns:
            if wanted and allowance.saved >= 0:
                trial = allowance.spend(wanted, speeds)
                self.plain_until = 0 if trial else self.steps + _PLAIN_STEPS
                self.last_trial = max(self.steps, self.plain_until - 1)
                return trial
        return best
