"""GPU work is timed with events, which are read only once they have passed."""

from typing import Any

import torch


def recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
