"""Trees from the drafters that continue the target's hidden states one token at a time."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from .speculator import ChainTreeSpeculator


class EagleTreeSpeculator(ChainTreeSpeculator, EagleSpeculator): ...


class MTPTreeSpeculator(ChainTreeSpeculator, MTPSpeculator): ...


class MultiModuleMTPTreeSpeculator(ChainTreeSpeculator, MultiModuleMTPSpeculator):
    """An MTP head with a layer for each depth. Every pass takes in all of the target's rows."""

    takes_unequal_trees = False  # its attention takes the longest request's rows from the CPU

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        MultiModuleMTPSpeculator.init_cudagraph_manager(self, cudagraph_mode)
        self.cudagraph_manager: Any = self.first_pass_graphs(self.cudagraph_manager.cudagraph_mode)


class Gemma4TreeSpeculator(ChainTreeSpeculator, Gemma4Speculator): ...
