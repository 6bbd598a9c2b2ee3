"""Steps under grammars, or with top-k or top-p, cost and accept otherwise, so each has a `Budget`.

Masks take the CPU's time, which shows only once the GPU waits for it, and a filter's time depends
on the logits. One model would have to learn each anew whenever such requests come or go.
"""

import bisect
from collections.abc import Callable, Sequence

from .budget import Budget
from .costs import Step

_SHARES = (1 / 8, 1 / 2)  # of a step's requests that have a grammar, between the regimes


class Regimes:
    def __init__(self, new_budget: Callable[[], Budget]) -> None:
        self.budgets = [new_budget() for _ in range(2 * (len(_SHARES) + 1))]
        self.budget = self.budgets[0]  # of the step that is being scheduled
        self.counted = self.timed = 0  # the regimes of the last counts, and of the last time

    def enter(self, grammars: int, filters: int, requests: int) -> int:
        """The result is the next step's regime, by its requests with a grammar or a filter.

        The last result would not tell: by then its requests may have ended, and others begun.
        """
        regime = 2 * bisect.bisect(_SHARES, grammars / max(1, requests)) + (2 * filters > requests)
        self.budget = self.budgets[regime]
        return regime

    def count(self, regime: int, verified: Sequence[int], accepted: Sequence[int]) -> None:
        """A step of that regime has ended. The counts are as for `Gains.observe`."""
        gains = self.budgets[regime].gains
        if regime != self.counted:
            gains.skip()
        self.counted = regime
        gains.observe(verified, accepted)

    def observe(
        self, regime: int, step: Step, seconds: float, tokens: float, prefills: int
    ) -> None:
        """Steps overlap, so the time of a regime's first step may be the last regime's."""
        if regime == self.timed:
            self.budgets[regime].observe(step, seconds, tokens, prefills)
        self.timed = regime

    def totals(self) -> tuple[float, float]:
        """The result is the seconds since boot, and the estimate of those with no speculation."""
        payoffs = [each.payoff for each in self.budgets]
        return sum(each.seconds for each in payoffs), sum(each.plain_seconds for each in payoffs)
