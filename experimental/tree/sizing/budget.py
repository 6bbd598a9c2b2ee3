"""`--nodes auto` picks the tree size that gives the highest throughput at the current load.

Throughput is acceptance length, from `Gains`, over step time, from `Costs`. Both learn only from
steps that run, so `Trials` gives a few steps to sizes that do not look best.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import Costs, Graphs, Step, rounded
from .gains import Gains
from .payoff import Payoff
from .profile import Profile
from .trials import Trials

_RECENT_STEPS = 200  # from which the rate and length of prefills are taken
# A choice stands for so many steps, which saves the scheduler's time. Plain steps tell little.
_CHOICE_STEPS, _PLAIN_CHOICE_STEPS = 4, 32


class _Choice(NamedTuple):
    batch: int
    most: int  # nodes that were allowed
    nodes: int
    step: int


class Budget:
    def __init__(
        self, sizes: Sequence[int], graphs: Graphs, profile: Profile, max_rows: int
    ) -> None:
        self.sizes, self.max_rows = sizes, max_rows
        self.gains, self.costs = Gains(sizes), Costs(graphs, profile)
        self.recent = [0.0] * 3  # tokens generated, prefills, and the rows of those
        self.context = 0.0  # the mean of the last step's decoding requests
        self.trials, self.payoff = Trials(), Payoff(self.costs)
        self.choice = _Choice(0, 0, 0, 0)

    def choose(self, batch: int, cap: int) -> int:
        """Each tree of the next step gets this many nodes, at most `cap`."""
        sizes = [n for n in self.sizes if n == 0 or (n <= cap and batch * (n + 1) <= self.max_rows)]
        self.trials.count_step(batch)
        if self.trials.has_plain_won():
            self._choose_anew(batch, sizes)
            if self.choice.nodes:  # the fit needs more such steps
                self.trials.run_plain()
            return 0
        if self.trials.steps < self.trials.plain_until:
            return 0
        choice = self.choice
        is_like = choice.most == sizes[-1] and abs(batch - choice.batch) <= batch / 16
        is_quiet = not choice.nodes and self.trials.are_quiet()
        stands = _PLAIN_CHOICE_STEPS if is_quiet else _CHOICE_STEPS
        if is_like and self.trials.steps - choice.step < stands:
            return choice.nodes
        return self._choose_anew(batch, sizes)

    def observe(self, step: Step, seconds: float, tokens: float, prefills: int = 0) -> None:
        """`tokens` counts what the step's decoding requests gained."""
        self.payoff.observe(step, seconds, tokens)
        if step.drafts and not self.choice.nodes:
            self.trials.refund(self._luck(step, tokens))
        elif self.trials.steps < self.trials.plain_until and step.requests and step.is_plain:
            self.trials.plain_lead += self._drafted_seconds(step) - seconds
        self.costs.observe(step, seconds)
        if step.requests:
            self.context = step.context / step.requests
        pairs = zip(self.recent, (tokens, prefills, step.prefill), strict=True)
        self.recent = [(1 - 1 / _RECENT_STEPS) * old + new for old, new in pairs]

    def _luck(self, verified: Step, tokens: float) -> float:
        """A trial of a tree gained so many plain steps more than was expected.

        The first tree after a pause takes longer than a steady one, which shows in the last steps.
        """
        expected = np.interp(verified.drafts / verified.requests, self.sizes, self.gains.tokens())
        steps, took = zip(*self.payoff.recent, strict=True)
        seconds = self.costs.seconds(steps)
        overrun = (sum(took) - sum(seconds)) / min(seconds) if self.costs.unit else 0
        return tokens / verified.requests - float(expected) - overrun

    def _drafted_seconds(self, plain: Step) -> float:
        """The chosen size would take this long to do a plain step's work."""
        nodes = self.choice.nodes
        tokens = self.gains.tokens()[self.sizes.index(nodes)]
        prefill = plain.prefill and rounded(plain.prefill * tokens)
        step = Step.steady(plain.requests, nodes, prefill, plain.context)
        return self.costs.seconds([step])[0] / tokens

    def _choose_anew(self, batch: int, sizes: list[int]) -> int:
        """The choice keeps the best size. The size that is returned may be a trial instead."""
        tokens = np.array(self.gains.tokens()[: len(sizes)])
        terms = self._mean_steps(batch, sizes, tokens)
        # Fewer nodes never cost more, whatever a stall in one of their few steps suggests.
        times = np.minimum.accumulate(self.costs.times(terms)[::-1])[::-1]
        best = int((tokens / times).argmax())
        self.choice = _Choice(batch, sizes[-1], sizes[best], self.trials.steps)
        if self.trials.are_due() and len(sizes) > 1:
            doubts, wants_plain = self.costs.doubts(terms, best), self.payoff.wants_timing(batch)
            best = self.trials.pick(tokens, times, doubts, best, wants_plain)
        return sizes[best]

    def _mean_steps(self, batch: int, sizes: list[int], tokens: np.ndarray) -> np.ndarray:
        """Each size gets the terms of its average step.

        A size that generates more tokens ends requests sooner, so more of its steps hold a prefill.
        """
        context = rounded(batch * self.context)
        terms = self.costs.terms([Step.steady(batch, nodes, 0, context) for nodes in sizes])
        generated, prefills, rows = self.recent
        if prefills < 0.1 or generated < 1:
            return terms
        arrivals = tokens * (batch * prefills / generated)
        shares = -np.expm1(-arrivals)
        lengths = (arrivals / shares * (rows / prefills)).tolist()
        mixed = [
            Step.steady(batch, n, rounded(p), context) for n, p in zip(sizes, lengths, strict=True)
        ]
        return terms + shares[:, None] * (self.costs.terms(mixed) - terms)
