"""`Allowance` limits the time for a step's masks, so that the GPU does not wait for them."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise

# Of a step. The CPU spends most of one on other work, and masks that delay it lengthen the steps
# from which their next allowance is taken.
_SHARE = 0.25
_STEPS = 15
MOST_SECONDS = 0.05  # whatever the steps take, since every other request waits for the masks


class Allowance:
    def __init__(
        self, most: float = MOST_SECONDS, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.most, self.clock = most, clock
        self.ends: deque[float] = deque(maxlen=_STEPS + 1)

    def count_step(self) -> None:
        self.ends.append(self.clock())

    def seconds(self) -> float:
        """The first steps get `most`. Later ones go by the median step, to ignore idle spells."""
        if len(self.ends) <= _STEPS:
            return self.most
        return min(self.most, _SHARE * statistics.median(b - a for a, b in pairwise(self.ends)))
