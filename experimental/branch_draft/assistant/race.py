"""`--draft-path auto` times the kernel and vLLM's loop on real steps, and keeps the faster.

It never waits for the GPU.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.logger import init_logger

from graft.engine.events import recorded_event

logger = init_logger("vllm.graft.branch_draft")

PATHS = ("kernel", "loop")
_TRIALS = 5  # of each path
_SHORT_CONTEXT = 2048


class Load(NamedTuple):
    requests: int
    context: int  # the longest, rounded up to a power of 2

    @classmethod
    def of(cls, requests: int, context: int) -> "Load":
        return cls(requests, max(_SHORT_CONTEXT, 1 << (context - 1).bit_length()))


@dataclass
class _Heat:
    """A heat holds the timings for one batch size and context length."""

    trials: list[tuple[Any, Any]] = field(default_factory=list)  # events; the paths take turns
    winner: str | None = None


class Race:
    def __init__(self, mark: Callable[[], Any] = recorded_event) -> None:
        self.mark = mark
        self.heats: dict[Load, _Heat] = defaultdict(_Heat)

    @contextmanager
    def run(self, load: Load, is_typical: bool) -> Iterator[str]:
        """The `with` block must take the path that is yielded. Only typical steps are timed."""
        heat = self.heats[load]
        is_full = len(heat.trials) == _TRIALS * len(PATHS)
        if is_full and heat.winner is None and heat.trials[-1][1].query():
            heat.winner = _judge(load, heat)
        if is_full or not is_typical:
            yield heat.winner or "loop"
            return
        start = self.mark()
        yield PATHS[len(heat.trials) % len(PATHS)]
        heat.trials.append((start, self.mark()))


def _judge(load: Load, heat: _Heat) -> str:
    times = [start.elapsed_time(end) for start, end in heat.trials]
    ms = {path: statistics.median(times[turn :: len(PATHS)]) for turn, path in enumerate(PATHS)}
    winner = min(PATHS, key=ms.__getitem__)
    logger.info(
        "graft: batch %d, up to %d tokens of context: drafting with the %s "
        "(kernel %.2f ms, loop %.2f ms).",
        *load,
        winner,
        *ms.values(),
    )
    return winner
