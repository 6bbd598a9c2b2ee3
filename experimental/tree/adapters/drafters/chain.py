"""EAGLE, MTP heads and standalone drafters run once for each token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from ...candidates.choices import Choices
from ..layers.attention.formats import gets_flashinfer
from .speculator import TreeSpeculator

# It takes the mode, and the rows that a request has beside its nodes.
MakeGraphs = Callable[[VllmConfig, torch.device, CUDAGraphMode, int], SpeculatorCudaGraphManager]


class ChainTreeSpeculator(TreeSpeculator):
    """An autoregressive drafter's scores hold only along its own chain."""

    first_pass_rows = 1  # beyond the N nodes

    def allocate_choices(self) -> tuple[Choices, Tensor]:
        choices, _ = super().allocate_choices()
        follows = torch.full_like(choices.tokens[0], -1, dtype=torch.int32)
        follows[:-1, 0] = torch.arange(1, self.shape.depth)
        return choices, follows.expand_as(choices.tokens)

    def use_graphs(self, make_graphs: MakeGraphs) -> None:
        """The first pass takes in the target's rows, so its graphs must match the target's."""
        self.make_graphs = make_graphs

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.prefill_cudagraph_manager = self.first_pass_graphs(cudagraph_mode)

    def first_pass_graphs(self, mode: CUDAGraphMode) -> SpeculatorCudaGraphManager:
        return self.make_graphs(self.vllm_config, self.device, mode, self.first_pass_rows)


class EagleTreeSpeculator(ChainTreeSpeculator, EagleSpeculator): ...


class MTPTreeSpeculator(ChainTreeSpeculator, MTPSpeculator): ...


class MultiModuleMTPTreeSpeculator(ChainTreeSpeculator, MultiModuleMTPSpeculator):
    """A multi-module MTP head has a layer for each depth. Each pass takes all the target's rows."""

    takes_unequal_trees = False  # its attention takes the longest request's rows from the CPU

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        MultiModuleMTPSpeculator.init_cudagraph_manager(self, cudagraph_mode)
        self.cudagraph_manager: Any = self.first_pass_graphs(self.cudagraph_manager.cudagraph_mode)


class Gemma4TreeSpeculator(ChainTreeSpeculator, Gemma4Speculator): ...


class StandaloneTreeSpeculator(ChainTreeSpeculator, StandaloneARSpeculator):
    first_pass_rows = 2  # the root, and the newly sampled token
    most_rows = 0  # that a request may have in this step's first pass

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # FlashInfer plans the first pass from the CPU's counts.
        self.takes_unequal_trees = not gets_flashinfer(vllm_config)

    def _build_attn_metadata(self, *args: Any, step: int, **kwargs: Any) -> dict[str, Any] | None:
        by_layer: dict[str, Any] | None = super()._build_attn_metadata(*args, step=step, **kwargs)
        if by_layer and step == 0:  # vLLM goes by the CPU's counts, which take the trees for equal
            for metadata in by_layer.values():
                if hasattr(metadata, "max_query_len"):  # not FlashInfer's, whose trees are equal
                    metadata.max_query_len = max(metadata.max_query_len, self.most_rows)
        return by_layer

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        self.most_rows = int(input_batch.num_scheduled_tokens.max()) + 1
        drafts = super().propose(input_batch, *args, **kwargs)
        if kwargs.get("num_speculative_tokens") == 0:
            # vLLM leaves -1 there, and embeds it in a later graph's padding rows.
            self.draft_tokens.zero_()
        return drafts
