"""Only a pipeline's last stage drafts and samples. vLLM sends one path to the others as a chain."""

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch

from graft.experiments import StepHooks


class EarlierStage(StepHooks):
    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        if batch.num_draft_tokens:  # a dead node is -1, which has no embedding
            batch.input_ids.clamp_(min=0)
