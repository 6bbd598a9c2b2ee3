"""`--nodes auto`: picks the tree size that gives the highest throughput at the current load.

Throughput is acceptance length over step time, so both are estimated for each size. A rung is a
size's index in the ascending list of sizes, and a load is a range of batch sizes. Acceptance length
is counted from the accepted paths. Step time is measured in trials: a few steps at another size,
compared with the steps right beside them, so that a change of context or load is not taken for an
effect of size.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

# Initial guesses, which measurements replace.
_ROWS_THAT_MATCH_THE_WEIGHTS = 300  # at which arithmetic takes as long as reading the weights
_DRAFTING_COST = 1.25
_FIRST_GAIN, _NEXT_GAIN, _GUESS_WEIGHT = 0.6, 0.8, 4

_DECAY = 0.999  # of the counts, in each step
_TRIAL_STEPS = 5  # the first and the last overlap with the other size, and are not timed
_TRIAL_SHARE = 0.002  # of the time, that the trials of one size may lose
_VOTES = 5  # measurements, whose median is a cost
_AGREEMENT = 0.08  # a measurement further from that median is soon repeated


class Gains:
    """Estimates the acceptance length at each size, from how often each node is accepted."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.rungs = [slice(low + 1, high + 1) for low, high in pairwise(sizes)]
        self.totals: list[tuple[int, int]] = []
        self.recent = [(0.0, 0.0)] * len(self.rungs)

    def observe(self, verified: Sequence[int], accepted: Sequence[int]) -> None:
        """Takes the totals since boot, by node number. Ignores the first, from warm-up."""
        totals = [(verified[rung.start], sum(accepted[rung])) for rung in self.rungs]
        self.recent = [
            (_DECAY * recent[0] + new[0] - old[0], _DECAY * recent[1] + new[1] - old[1])
            for recent, new, old in zip(self.recent, totals, self.totals or totals, strict=True)
        ]
        self.totals = totals

    def tokens(self) -> list[float]:
        """The acceptance length at each size. With few counts, it leans on the size below."""
        gains, guess = [1.0], _FIRST_GAIN
        for steps, wins in self.recent:
            gains.append(max(0.0, wins + _GUESS_WEIGHT * guess) / (steps + _GUESS_WEIGHT))
            guess = _NEXT_GAIN * gains[-1]
        return list(accumulate(gains))


@dataclass
class _Edge:
    """What is known about the extra step time from one size to the next, at one load."""

    correction: float = 0.0  # to the logarithm of the ratio of their guessed costs
    measurements: int = 0
    doubts: int = 0  # measurements in a row that were far from the correction
    trials: int = 0
    last_trial: int = 0
    # The guess has a vote too, so that no one measurement decides.
    recent: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=_VOTES))

    def record(self, correction: float) -> None:
        self.recent.append(correction)
        self.correction = statistics.median(self.recent)
        self.measurements += 1
        self.doubts = self.doubts + 1 if abs(correction - self.correction) > _AGREEMENT else 0


@dataclass
class _Stretch:
    """Consecutive steps with the same size and load, and the times of the latest ones."""

    batch: int
    rung: int
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TRIAL_STEPS))


def _load(batch: int) -> int:
    """The batch size's bucket. There are two for each doubling."""
    return math.ceil(2 * math.log2(batch))


class Budget:
    def __init__(self, sizes: Sequence[int], max_rows: int, has_drafter: bool = True) -> None:
        self.sizes, self.max_rows = sizes, max_rows
        self.drafting_cost = _DRAFTING_COST if has_drafter else 1.0
        self.gains = Gains(sizes)
        self.edges: dict[int, list[_Edge]] = defaultdict(lambda: [_Edge() for _ in sizes[1:]])
        self.steps: dict[int, int] = defaultdict(int)  # chosen at each load
        self.trial: list[int] = []  # the rungs of its remaining steps
        self.stretches: deque[_Stretch] = deque(maxlen=2)

    def choose(self, batch: int, cap: int) -> int:
        """The nodes for the next step."""
        rungs = sum(n == 0 or (n <= cap and batch * (n + 1) <= self.max_rows) for n in self.sizes)
        self.steps[_load(batch)] += 1
        if not self.trial:
            costs, tokens = self._log_costs(batch), self.gains.tokens()
            speeds = [math.log(tokens[rung]) - costs[rung] for rung in range(rungs)]
            best = speeds.index(max(speeds))
            self._plan_trial(batch, best, speeds)
            if not self.trial:
                return self.sizes[best]
        return self.sizes[min(self.trial.pop(), rungs - 1)]

    def observe_time(self, batch: int, nodes: int, seconds: float) -> None:
        """Record the time of a step that had no prefill, and the same size as its neighbours."""
        rung, last = self.sizes.index(nodes), self.stretches[-1] if self.stretches else None
        if last is None or (_load(last.batch), last.rung) != (_load(batch), rung):
            if len(self.stretches) == 2:
                self._compare(*self.stretches)
                self.stretches.clear()  # or a disturbed trial would count twice
            self.stretches.append(last := _Stretch(batch, rung))
        last.batch = batch
        last.seconds.append(seconds)
        if len(self.stretches) == 2 and len(last.seconds) == _TRIAL_STEPS:
            self._compare(self.stretches.popleft(), last)

    def _guess(self, batch: int, nodes: int) -> float:
        arithmetic = math.hypot(1, batch * (nodes + 1) / _ROWS_THAT_MATCH_THE_WEIGHTS)
        return math.log(arithmetic * (self.drafting_cost if nodes else 1))

    def _log_costs(self, batch: int) -> list[float]:
        guesses = pairwise(self._guess(batch, nodes) for nodes in self.sizes)
        # More nodes never cost less, whatever a disturbed measurement says.
        rises = (
            max(0.0, high - low + edge.correction)
            for (low, high), edge in zip(guesses, self.edges[_load(batch)], strict=True)
        )
        return list(accumulate(rises, initial=self._guess(batch, 0)))

    def _compare(self, one: _Stretch, other: _Stretch) -> None:
        if _load(one.batch) != _load(other.batch):
            return
        low, high = sorted((one, other), key=lambda stretch: stretch.rung)
        edges = self.edges[_load(one.batch)][low.rung : high.rung]
        measured = math.log(statistics.median(high.seconds) / statistics.median(low.seconds))
        guessed = [self._guess(each.batch, self.sizes[each.rung]) for each in (low, high)]
        known = guessed[1] - guessed[0] + sum(edge.correction for edge in edges)
        fewest = min(edge.measurements for edge in edges)
        least_known = [edge for edge in edges if edge.measurements == fewest]
        for edge in least_known:
            edge.record(edge.correction + (measured - known) / len(least_known))

    def _plan_trial(self, batch: int, best: int, speeds: list[float]) -> None:
        """Start a trial if one is due: of the next size up or down, or of no drafting at all."""
        edges, step = self.edges[_load(batch)], self.steps[_load(batch)]
        rest = step - max(edge.last_trial for edge in edges)
        above = best + 1
        if best == 0 and len(speeds) > 1:
            # The smallest trees may lose where a larger one wins, so look past the best known.
            above = speeds.index(max(speeds[1:]), 1) + 1 + edges[0].trials % 2
            above = min(above, len(speeds) - 1)
        for rung in (above, best - 1, 0):
            if 0 <= rung < len(speeds) and rung != best and rest > 2 * _TRIAL_STEPS:
                edge, loss = edges[min(rung, best)], 0.02 + math.expm1(speeds[best] - speeds[rung])
                patience = min(1, (edge.trials + (rung < best - 1)) / 2)
                pause = patience * loss / _TRIAL_SHARE
                if edge.doubts:
                    pause = min(pause, 2**edge.doubts)
                if step - edge.last_trial > pause * _TRIAL_STEPS:
                    edge.trials, edge.last_trial = edge.trials + 1, step
                    self.trial = [rung] * _TRIAL_STEPS
                    return
