"""A `Profile` holds what the CUDA graphs took at boot, on random tokens."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    sizes: tuple[int, ...]  # ascending
    times: tuple[float, ...]

    @classmethod
    def of(cls, timed: dict[int, float], unit: float) -> "Curve":
        """A larger size never takes less."""
        sizes = sorted(timed)
        return cls(tuple(sizes), tuple(accumulate((timed[n] / unit for n in sizes), max)))

    def at(self, size: int) -> float:
        """Past its end a curve goes on as it ended."""
        if size <= self.sizes[-1] or len(self.sizes) == 1:
            return float(np.interp(size, self.sizes, self.times))
        slope = (self.times[-1] - self.times[-2]) / (self.sizes[-1] - self.sizes[-2])
        return self.times[-1] + slope * (size - self.sizes[-1])


class Profile(NamedTuple):
    target: Curve  # by rows
    drafter: Curve  # by requests
    unit: float | None  # of both, in seconds: the target's pass over one row

    @classmethod
    def of(cls, target: dict[int, float], drafter: dict[int, float]) -> "Profile":
        """The times are in ms."""
        unit = target[min(target)]
        return cls(Curve.of(target, unit), Curve.of(drafter, unit), unit / 1000)

    @classmethod
    def untimed(cls, has_drafter: bool) -> "Profile":
        """An engine with no graphs starts from the shape of a dense model's curves."""
        drafter = {1: 0.25, 100: 0.75} if has_drafter else {1: 0.02}
        return cls.of({1: 1.0, 150: 1.075, 450: 1.825}, drafter)._replace(unit=None)
