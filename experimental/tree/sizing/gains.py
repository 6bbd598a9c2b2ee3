"""`Gains` estimates the acceptance length at each size of tree, from the accepted nodes.

A band is the nodes that one size adds to the size below it. A band's gain is the number of those
that a request accepts in a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

# Recent counts fade with each step, and faster when a large batch soon replaces them.
_RECENT_STEPS, _RECENT_TREES = 128, 2000
_REMEMBERED_TREES = 1000
# If the last steps stray by so many standard deviations, the text has changed and counts fade fast.
_LAST_STEPS, _CHANGE_SIGMAS, _FADING_AT_A_CHANGE = 16, 2.5, 0.5
_FIRST_RATIO, _NEXT_RATIO, _GUESS_WEIGHT = 0.6, 0.8, 4


@dataclass
class _Band:
    nodes: slice
    ratio: float  # a guess at its gain over that of the band below
    totals: tuple[int, int] | None = None  # since boot: trees that had it, and accepted nodes
    trees: float = 0.0  # these two are recent
    wins: float = 0.0
    # Of the last trees that had it, however long ago: its accepted nodes, and those one band below.
    old_wins: float = 0.0
    old_wins_below: float = 0.0

    def counts(self, verified: Sequence[int], accepted: Sequence[int]) -> tuple[int, int]:
        old, self.totals = self.totals, (verified[self.nodes.start], sum(accepted[self.nodes]))
        old = old or self.totals
        return self.totals[0] - old[0], self.totals[1] - old[1]

    def gain(self, below: float) -> float:
        """With few recent counts, a band leans on the one below, and so follows the traffic."""
        ratio = (self.old_wins + _GUESS_WEIGHT * self.ratio) / (self.old_wins_below + _GUESS_WEIGHT)
        return max(0.0, self.wins + _GUESS_WEIGHT * ratio * below) / (self.trees + _GUESS_WEIGHT)


class Gains:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.bands = [
            _Band(slice(low + 1, high + 1), _NEXT_RATIO if low else _FIRST_RATIO)
            for low, high in pairwise(sizes)
        ]
        self.excess = self.variance = 0.0  # of the last steps' accepted nodes, over those expected

    def observe(self, verified: Sequence[int], accepted: Sequence[int]) -> None:
        """The counts are totals since boot, by node. The first, from warm-up, are ignored."""
        counts = [band.counts(verified, accepted) for band in self.bands]
        fading = 1 / (1 + 1 / _RECENT_STEPS + max(counts)[0] / _RECENT_TREES) if counts else 1
        if counts and max(counts)[0] and self._has_changed(counts):
            fading = _FADING_AT_A_CHANGE
        below = 1.0  # every root is accepted
        for band, (trees, wins) in zip(self.bands, counts, strict=True):
            band.trees, band.wins = fading * band.trees + trees, fading * band.wins + wins
            if trees > 0:
                kept = 1 / (1 + trees / _REMEMBERED_TREES)
                band.old_wins = kept * band.old_wins + wins
                band.old_wins_below = kept * band.old_wins_below + below * trees
                below = wins / trees

    def _has_changed(self, counts: list[tuple[int, int]]) -> bool:
        """A tree's accepted nodes are taken to vary as a geometric distribution does."""
        gains = [above - below for below, above in pairwise(self.tokens())]
        expected = sum(trees * gain for (trees, _), gain in zip(counts, gains, strict=True))
        kept = 1 - 1 / _LAST_STEPS
        self.excess = kept * self.excess + sum(wins for _, wins in counts) - expected
        self.variance = kept**2 * self.variance + expected * (1 + expected / max(counts)[0])
        if self.excess**2 <= _CHANGE_SIGMAS**2 * (self.variance + 1):
            return False
        self.excess *= _FADING_AT_A_CHANGE
        return True

    def skip(self) -> None:
        """What was counted since the last observation was of other traffic."""
        for band in self.bands:
            band.totals = None

    def tokens(self) -> list[float]:
        """The list has each size's acceptance length."""
        gains = accumulate(self.bands, lambda below, band: band.gain(below), initial=1.0)
        return list(accumulate(gains))
