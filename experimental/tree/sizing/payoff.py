"""Estimates how long the tokens that were delivered would have taken with no speculation."""

import numpy as np

from .costs import Costs, Step

_STEPS = 8  # that are estimated together
_MOST_DOUBT = 0.2  # of their ratio, beyond which they are left out


class Payoff:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.seconds = self.plain_seconds = 0.0  # since boot: as measured, and as estimated
        self.has_seen_plain = False
        self.waiting: list[tuple[Step, float, float]] = []

    def observe(self, step: Step, seconds: float, tokens: float) -> None:
        self.has_seen_plain |= step.requests > 0 and step.nodes == 0
        self.waiting.append((step, seconds, tokens))
        if len(self.waiting) == _STEPS:
            steps, times, gained = zip(*self.waiting, strict=True)
            self.waiting = []
            terms = np.array([self.costs.terms(steps).sum(0), self._plain_terms(steps, gained)])
            is_known = self.has_seen_plain and self.costs.is_ready
            if is_known and self.costs.doubts(terms, 0)[1] <= _MOST_DOUBT:
                own, plain = self.costs.times(terms).tolist()
                self.seconds += sum(times)
                self.plain_seconds += sum(times) * plain / own

    def _plain_terms(self, steps: tuple[Step, ...], gained: tuple[float, ...]) -> np.ndarray:
        """The same steps without their drafts, and as many more as make up for those."""
        same = self.costs.terms([Step(each.requests, 0, 0, each.prefill) for each in steps])
        more = self.costs.terms([Step(each.requests, 0, 0) for each in steps])
        counts = [
            tokens / each.requests - 1 if each.requests else 0
            for each, tokens in zip(steps, gained, strict=True)
        ]
        return same.sum(0) + np.array(counts) @ more
