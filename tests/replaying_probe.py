"""A worker in another process imports this as its extension, and from then on replays graphs."""

from vllm.config import CUDAGraphMode

from tests.probe import Probe
from tests.replays import replayed_graphs

__all__ = ["Probe"]

FOR_GOOD = replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE)
FOR_GOOD.__enter__()
