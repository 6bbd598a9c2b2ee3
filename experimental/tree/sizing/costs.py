"""`Costs` predicts how long a step takes, and corrects that with the time of every step.

The time is a weighted sum of terms: the two passes as they were timed at boot, and what those leave
out. A Kalman filter fits the weights, so steps at one size and load also tell about the others.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .profile import Profile

_CONTEXT_IN_A_UNIT = 150_000  # tokens, whose KV takes about as long to read as the weights do
_LONGEST_WINDOW = 8  # steps
_MOST_SKIPPED = 3  # windows in a row, of plain steps like the last, that are not learned from
# How far times wander in a step, as a share: all together, and each term against its first spread.
_COMMON_DRIFT, _TERM_DRIFT = 4e-3, 5e-4
_LEAST_NOISE, _FIRST_NOISE, _NOISE_WINDOWS = 0.01, 0.05, 30
_FORGETTING = 0.15  # the share of the way back to the first doubts, at a change
_SLOW_WINDOWS = 3  # in a row, that are a change and no stall
_AFTER_A_STALL = 3  # windows
_SURPRISE = 3.0  # standard deviations, beyond which one measurement moves the fit no further

# A step's nodes, and whether it has drafts, a prefill and a graph.
_Kind = tuple[int, bool, bool, bool]
_PLAIN = {(0, False, False, True)}


class Step(NamedTuple):
    requests: int  # that decode
    nodes: int  # that are drafted for each, to be verified in the next step
    drafts: int  # rows, of all the requests together
    prefill: int = 0  # rows
    context: int = 0  # tokens, of the decoding requests together

    @classmethod
    def steady(cls, requests: int, nodes: int, prefill: int = 0, context: int = 0) -> "Step":
        return cls(requests, nodes, requests * nodes, prefill, context)

    @property
    def rows(self) -> int:
        return self.requests + self.drafts + self.prefill

    @property
    def is_plain(self) -> bool:
        return self.nodes == self.drafts == 0


class Graphs(NamedTuple):
    """A CUDA graph takes at most this many rows, in a step without a prefill and in one with."""

    decode: int
    mixed: int

    def hold(self, step: Step) -> bool:
        return step.rows <= (self.mixed if step.prefill else self.decode)


def _terms(step: Step, graphs: Graphs, profile: Profile) -> list[tuple[float, float, float]]:
    """Each term has a value, a guess at its weight, and that guess's spread."""
    drafts, verifies, has_graph = step.nodes > 0, step.drafts > 0, graphs.hold(step)
    context, own_nodes = step.context / _CONTEXT_IN_A_UNIT, step.drafts / max(step.requests, 1)
    rows = profile.target.at(step.rows) - 1
    return [
        (1, 1.0, 0.2),
        (rows, 1.0, 0.6),
        (drafts * profile.drafter.at(step.requests), 1.0, 0.4),
        # The builder, each request's state, and each row's logits and mask.
        (drafts, 0.05, 0.2),
        (step.requests / 100, 0.1, 0.3),
        ((step.requests + step.drafts) / 300, 0.05, 1.0),
        # The CPU can be the limit.
        (verifies, 0.02, 0.15),
        (verifies * step.requests / 100, 0.0, 0.3),
        (step.prefill > 0, 0.1, 0.5),
        (step.prefill > 0 and verifies, 0.1, 0.5),
        (not has_graph, 0.5, 1.5),
        (0 if has_graph else min(rows, 3), 0.0, 0.5),  # rows are free while the GPU awaits it
        # Attention reads the context, the drafter reads its own, and each node computes with it.
        (context, 0.7, 0.7),
        (context * drafts, 0.1, 0.3),
        (context * (own_nodes / 64) ** 2, 0.7, 0.7),
    ]


@functools.lru_cache(4096)
def _values(step: Step, graphs: Graphs, profile: Profile) -> np.ndarray:
    return np.array([value for value, _, _ in _terms(step, graphs, profile)], dtype=float)


class Costs:
    def __init__(self, graphs: Graphs, profile: Profile) -> None:
        self.graphs, self.profile = graphs, profile
        terms = _terms(Step(0, 0, 0), graphs, profile)
        _, self.weights, spreads = np.array(terms, dtype=float).T.copy()
        self.first_weights, self.first_covariance = self.weights.copy(), np.diag(spreads**2)
        self.covariance = self.first_covariance.copy()
        self.unit = profile.unit  # seconds for a weight of 1
        self.noise = [_FIRST_NOISE**2] * 2  # as a share, squared: without a prefill, and with one
        self.surprises = 0  # slow windows in a row
        self.since_stall = _AFTER_A_STALL  # windows
        self.last_kinds: set[_Kind] = set()  # in the last window
        self.load = 0.0  # in doublings of the requests
        self.changes = 0  # times that the steps were found to have changed
        self.window: list[tuple[Step, float]] = []
        self.kinds: list[_Kind] = []  # of its steps
        self.skipped = 0

    def terms(self, steps: Sequence[Step]) -> np.ndarray:
        """Each step gets a row of terms. A sum of rows stands for those steps together."""
        return np.array([_values(step, self.graphs, self.profile) for step in steps])

    def times(self, terms: np.ndarray) -> np.ndarray:
        """Only the ratios of these times have a meaning."""
        return np.maximum(terms @ self.weights, 0.05)

    def seconds(self, steps: Sequence[Step]) -> list[float]:
        """They are 0 until something has been timed."""
        return [(self.unit or 0) * float(each) for each in self.times(self.terms(steps))]

    def doubts(self, terms: np.ndarray, index: int) -> np.ndarray:
        """A doubt is the standard deviation of the log of a time's ratio to that at `index`."""
        shares = terms / self.times(terms)[:, None]
        shares = shares - shares[index]
        return np.sqrt(np.maximum(((shares @ self.covariance) * shares).sum(1), 0))

    def observe(self, step: Step, seconds: float) -> None:
        """Steps must come in order, each with the time from the last one's result to its own.

        Steps overlap, so part of one's time may show in its neighbour's. They are therefore summed
        in windows, which end between steps that are alike.
        """
        kind = (step.nodes, step.drafts > 0, step.prefill > 0, self.graphs.hold(step))
        if len(self.window) >= (2 if self.kinds[-2:] == [kind, kind] else _LONGEST_WINDOW):
            if self._is_routine():
                self.skipped += 1
            else:
                steps, times = zip(*self.window, strict=True)
                self._learn(steps, sum(times))
                self.skipped = 0
            self.window, self.kinds = [], []
        self.window.append((step, seconds))
        self.kinds.append(kind)

    def _is_routine(self) -> bool:
        """Learning takes 2% of the CPU's time, which is often the limit in plain steps."""
        is_calm = self.since_stall > _AFTER_A_STALL and self.skipped < _MOST_SKIPPED
        return is_calm and {*self.kinds} == self.last_kinds == _PLAIN

    def _learn(self, steps: Sequence[Step], seconds: float) -> None:
        each = self.terms(steps)
        terms, predicted = each.sum(0), self.times(each)
        self.unit = self.unit or max(seconds, 1e-9) / float(predicted.sum())
        took, is_mixed = seconds / self.unit, any(step.prefill for step in steps)
        elapsed = len(steps) * (1 + self.skipped)  # steps
        self.covariance += elapsed * (
            _COMMON_DRIFT**2 * np.outer(self.weights, self.weights)
            + (_TERM_DRIFT * self._pace(terms)) ** 2 * self.first_covariance
        )
        load = math.log2(max(1, steps[-1].requests))
        if abs(load - self.load) >= 1:  # the fit was made for other steps
            self.load = load
            self._forget(terms)
        error, variance = self._miss(each, took, is_mixed)
        kinds, before = {*self.kinds}, self.last_kinds
        self.last_kinds = kinds
        if self._have_changed(error / math.sqrt(variance)):
            if kinds == before:  # so it is the machine that has changed its pace
                took = float(predicted.sum())
                self.unit = max(seconds, 1e-9) / took
            self._forget(terms)
            self.changes += 1
            error, variance = self._miss(each, took, is_mixed)
        size, leverage = abs(error) / math.sqrt(variance), self.covariance @ terms
        self.noise[is_mixed] *= 1 + (min(size, _SURPRISE) ** 2 - 1) / _NOISE_WINDOWS
        if size > _SURPRISE:
            variance *= (size / _SURPRISE) ** 2
        self.weights += leverage * (error / variance)
        self.covariance -= np.outer(leverage, leverage) / variance

    def _miss(self, each: np.ndarray, took: float, is_mixed: bool) -> tuple[float, float]:
        """The miss is the time taken less the time predicted. Its variance comes with it."""
        terms, predicted = each.sum(0), self.times(each)
        noise = (self.noise[is_mixed] + _LEAST_NOISE**2) * float(predicted @ predicted)
        return took - float(terms @ self.weights), float(terms @ self.covariance @ terms) + noise

    def _have_changed(self, deviations: float) -> bool:
        """One slow window is a stall, and the steps that were queued behind it then come early."""
        is_slow = deviations > _SURPRISE
        self.surprises = self.surprises + 1 if is_slow else 0
        self.since_stall = 0 if is_slow else self.since_stall + 1
        if self.surprises == _SLOW_WINDOWS:
            self.surprises = 0
            return True
        return deviations < -_SURPRISE and self.since_stall > _AFTER_A_STALL

    def _pace(self, terms: np.ndarray) -> float:
        """The pace is the steps' time over the first guess, whose unit may be from a slow start."""
        return float(self.times(terms) / (terms @ self.first_weights))

    def _forget(self, terms: np.ndarray) -> None:
        """The fit becomes less sure, but never less than at first, at the pace of those steps."""
        first = self._pace(terms) ** 2 * self.first_covariance
        self.covariance += _FORGETTING * (first - self.covariance)


def rounded(count: float) -> int:
    """A count is rounded to eight values in each doubling, so that steps recur in the cache."""
    return round(2 ** (round(8 * math.log2(max(count, 1))) / 8))


def load_of(requests: float) -> int:
    """A load is a doubling of the requests. A full server's power of two lies in its middle."""
    return round(math.log2(max(requests, 1)))
