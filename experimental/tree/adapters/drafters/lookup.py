"""With no draft model there are no candidates, and the builder has the request's own text alone."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ...candidates.choices import Candidates, Choices
from ...stage_graphs import StageGraphs


class LookupSpeculator(BaseSpeculator):
    draft_attn_layer_names: frozenset[str] = frozenset()
    acceptance_estimator = None
    takes_unequal_trees = True

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.temperatures = torch.zeros(vllm_config.scheduler_config.max_num_seqs, device=device)
        self.choices = Choices.allocate((1, 0, 1), device)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None: ...

    def capture(self) -> None: ...

    def begin_step(self, step: SchedulerOutput) -> None: ...

    def put_off(self, *step: Any) -> bool:
        return True

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        return self.choices.tokens.new_empty(input_batch.num_reqs, 0)

    def candidates(self, num_reqs: int, max_depth: int, graphs: StageGraphs) -> Candidates:
        return Candidates(self.choices, None, self.temperatures)
