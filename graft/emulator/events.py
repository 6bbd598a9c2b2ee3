"""An event holds the time at which it was recorded, since the emulator queues no work."""

import time
from typing import Any

import torch


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.seconds - self.seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...

    synchronize = wait


def install() -> None:
    torch.Event = torch.cuda.Event = Event  # type: ignore[misc, assignment]
