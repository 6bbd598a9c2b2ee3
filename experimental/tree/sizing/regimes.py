"""Steps under grammars cost more and accept more, so they have a `Budget` of their own.

Their masks take the CPU's time, which shows only once the GPU waits for it. No term of one model
could stand for that, and it would be learned anew whenever grammars come or go.
"""

import bisect
from collections.abc import Callable

from .budget import Budget
from .costs import Step

_SHARES = (1 / 8, 1 / 2)  # of a step's requests that have a grammar, between the regimes


class Regimes:
    def __init__(self, new_budget: Callable[[], Budget]) -> None:
        self.budgets = [new_budget() for _ in range(len(_SHARES) + 1)]
        self.budget = self.budgets[0]  # of the last step's regime

    def observe(
        self, step: Step, seconds: float, tokens: float, prefills: int, grammars: int
    ) -> None:
        """`grammars` counts the decoding requests that have one. The rest is as in `Budget`."""
        if step.requests:
            budget = self.budgets[bisect.bisect(_SHARES, grammars / step.requests)]
            if budget is not self.budget:
                budget.gains.skip()
            self.budget = budget
        self.budget.observe(step, seconds, tokens, prefills)

    def totals(self) -> tuple[float, float]:
        """The result is the seconds since boot, and the estimate of those with no speculation."""
        payoffs = [each.payoff for each in self.budgets]
        return sum(each.seconds for each in payoffs), sum(each.plain_seconds for each in payoffs)
