"""`Prices` learns from timed steps how many tokens pay for the experts that a MoE's rows read.

Experts are counted in *sets*. One row reads one set, and further rows read less and less.
"""

from typing import NamedTuple

_FIRST_SHARE = 0.25  # of a plain step, a guess at what one set takes
_GUESS_WEIGHT = 4.0  # in squared sets
_RATE_STEPS, _COST_STEPS = 32, 200  # over which each is averaged
_LONGEST_PERIOD = 4  # forward passes. In a longer one the server was idle, or held up.


class Experts(NamedTuple):
    per_layer: int
    per_token: int

    @property
    def miss(self) -> float:
        """A row passes over a given expert with this chance."""
        return 1 - self.per_token / self.per_layer

    def sets(self, rows: float) -> float:
        """So many rows read this many sets, if each picks at random."""
        return float(1 - self.miss**rows) / (1 - self.miss)


class Timing(NamedTuple):
    """A step with drafts and with no prefill was timed so."""

    rows: int  # of the forward pass, dead or live
    sets: float
    tokens: float  # that its requests were expected to gain
    forward: float  # ms
    period: float  # ms until the next step began


class Prices:
    def __init__(self) -> None:
        self.last: Timing | None = None
        self.tokens = self.ms = 0.0  # recent sums
        # Recent sums over neighbouring steps that differ only in their sets: of that difference
        # squared, and of its product with the difference in time.
        self.squares = self.products = 0.0

    def observe(self, step: Timing) -> None:
        last, self.last = self.last, step
        if last is None or last.rows != step.rows:
            self._count(step)
            return
        sets, ms, kept = step.sets - last.sets, step.forward - last.forward, 1 - 1 / _COST_STEPS
        if abs(ms) < (0.5 + abs(sets) / 2) * min(step.forward, last.forward):  # or else one stalled
            self.squares = kept * self.squares + sets * sets
            self.products = kept * self.products + sets * ms
            self._count(step)

    def _count(self, step: Timing) -> None:
        if step.period < _LONGEST_PERIOD * step.forward:
            kept = 1 - 1 / _RATE_STEPS
            self.tokens, self.ms = kept * self.tokens + step.tokens, kept * self.ms + step.period

    @property
    def tokens_a_set(self) -> float:
        """The server generates this many tokens in the time that one set takes."""
        if not (self.last and self.ms):
            return _FIRST_SHARE
        guess = _FIRST_SHARE * self.last.forward / (1 + _FIRST_SHARE * (self.last.sets - 1))
        ms = (self.products + _GUESS_WEIGHT * guess) / (self.squares + _GUESS_WEIGHT)
        return max(0.0, ms) * self.tokens / self.ms
