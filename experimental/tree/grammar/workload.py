"""A step's time for masks is shared among its requests, and the work among threads if it pays."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_MOST_THREADS = 8
_WORTH_THREADS = 0.0025  # seconds of work. Less is done sooner by the one thread that has it.
# Seconds for a request. Less is mostly Python, and threads would only wait for each other.
_WORTH_A_THREAD = 0.0004


class Workload:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.threads = max(1, min(_MOST_THREADS, (os.cpu_count() or 1) // 2))
        self.helpers = ThreadPoolExecutor(self.threads, "graft-masks")

    def run(self, fill: Callable[[int, float], None], requests: int, seconds: float) -> None:
        """`fill` is called with each request's index, and its part of the seconds.

        This thread starts alone, and so finds out how long a request takes.
        """
        start, share = self.clock(), seconds * max(1, min(self.threads, requests) / 2) / requests
        for done in range(1, requests + 1):
            fill(done - 1, share)
            spent, left = self.clock() - start, range(done, requests)
            is_slow = spent > max(
                _WORTH_THREADS * max(1 / 4, done / requests), _WORTH_A_THREAD * done
            )
            if is_slow and min(self.threads, len(left)) > 1:
                self._together(fill, left, max(seconds - spent, seconds / 2))
                return

    def _together(self, fill: Callable[[int, float], None], left: range, seconds: float) -> None:
        threads = min(self.threads, len(left))

        def fill_share(thread: int) -> None:
            for index in left[thread::threads]:
                fill(index, seconds * threads / len(left))

        others = self.helpers.map(fill_share, range(1, threads))
        fill_share(0)
        list(others)
