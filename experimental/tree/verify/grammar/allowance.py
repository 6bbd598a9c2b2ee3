"""How long a step's masks may take, so that the GPU does not wait for them."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

# Of a step. The CPU spends most of one on other work, and masks that delay it lengthen the steps
# from which their next allowance is taken.
_SHARE = 0.25
_STEPS = 15


class Allowance:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.ends: deque[float] = deque(maxlen=_STEPS + 1)

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        # The engine spins through empty steps while a request waits for its grammar to compile.
        if step.total_num_scheduled_tokens:
            self.ends.append(self.clock())

    def seconds(self) -> float:
        """Unlimited until some steps have been seen. The median passes over idle spells."""
        if len(self.ends) <= _STEPS:
            return math.inf
        return _SHARE * statistics.median(b - a for a, b in pairwise(self.ends))
