"""Times GPU work as a CUDA graph replays it, with no launch cost."""

import statistics
from collections.abc import Callable

import torch

_REPLAYS = 15


def microseconds_a_call(work: Callable[[int], object], calls: int = 20) -> float:
    """The median. `work` gets the call's number, by which it can rotate its buffers."""
    work(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            work(call)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return 1e3 * statistics.median(times) / calls
