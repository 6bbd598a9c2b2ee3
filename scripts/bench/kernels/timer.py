"""This module times GPU work as a CUDA graph replays it, with no launch cost."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

_REPLAYS = 15


def microseconds_a_call(work: Callable[[int], object], calls: int = 20) -> float:
    """The result is a median. `work` gets the call's number, by which it can rotate its buffers."""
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


def compare(
    kernels: dict[str, Callable[[Tensor], None]], caches: Tensor, output: Tensor, calls: int
) -> dict[str, float]:
    """Each kernel takes the caches in turn, and must leave in `output` what the first one did."""

    def time(attend: Callable[[Tensor], None]) -> tuple[float, Tensor]:
        took = microseconds_a_call(lambda call: attend(caches[call % len(caches)]), calls)
        return took, output.clone()

    times, outputs = zip(*map(time, kernels.values()), strict=True)
    for other in outputs[1:]:
        torch.testing.assert_close(other, outputs[0], atol=0.02, rtol=0.02)
    return dict(zip(kernels, times, strict=True))
