"""A step's small stages run as CUDA graphs, since their launches take longer than their kernels.

A stage is captured once it has run a few times with the same key, so only the batches that a server
meets get graphs, and none is padded. A stage allocates little, so the graphs need no memory set
aside for them.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_EAGER_RUNS = 2  # with one key. They load its kernels, and a key that never recurs costs nothing.
_MOST_GRAPHS, _MOST_KEYS = 1024, 16384


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    """The result is the part of a key for the tensors that may move between steps."""
    return tuple(0 if each is None else each.data_ptr() for each in tensors)


class Recorder:
    """It captures stages that run one after another, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, stage: Callable[[], Any]) -> Callable[[], Any]:
        """Nothing runs yet. Unlike `torch.cuda.graph`, this does not wait for the GPU."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            result = stage()
            graph.capture_end()

        def replay() -> Any:
            graph.replay()
            return result

        return replay


class StageGraphs:
    def __init__(self) -> None:
        self.recorder: Recorder | None = None  # until `start`, every stage runs eagerly
        self.graphs: dict[Hashable, Callable[[], Any]] = {}
        self.runs: Counter[Hashable] = Counter()

    def start(self, device: torch.device) -> None:
        """From here on, no buffer that a stage uses may move, unless its address is in the key."""
        self.recorder, self.graphs = Recorder(device), {}

    def run(self, stage: Callable[[], Any], *key: Hashable) -> Any:
        """`stage` must only launch kernels, and the key must hold every number that they depend on.

        Its result is valid until the next stage runs.
        """
        if replay := self.graphs.get(key):
            return replay()
        if self.recorder is None:
            return stage()
        if len(self.runs) == _MOST_KEYS:
            self.runs.clear()
        self.runs[key] += 1
        if self.runs[key] <= _EAGER_RUNS:
            return stage()
        del self.runs[key]
        if len(self.graphs) == _MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        replay = self.graphs[key] = self.recorder.capture(stage)
        return replay()
