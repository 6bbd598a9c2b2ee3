"""Only a pipeline's last stage drafts and samples. The others verify what it sends them.

A tree's parents travel in its drafts. vLLM later sends back the samples, from which a stage finds
the accepted path again, and commits it.

Uses vllm.v1.worker.gpu.pp_utils.PPHandler
Uses vllm.v1.worker.gpu.pp_utils.PendingRecv
Mirrors vllm.v1.worker.gpu.pp_utils.PPHandler.get_prev_sampled_outputs
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from graft.experiments import StepHooks

from ..batch import NO_TREES, TreeBatch
from ..grammar.messages import parents_of
from ..verify.retrace import retrace
from .forward import TreeForward
from .progress import Progress


class PathStage(StepHooks):
    """vLLM sends and commits one path as it does a chain."""

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        if batch.num_draft_tokens:  # a dead node is -1, which has no embedding
            batch.input_ids.clamp_(min=0)


@dataclass
class _Uncommitted:
    number: int  # of its step
    slots: np.ndarray  # vLLM's own array, which tells the step's entry in its queue
    req_ids: list[str]  # of the trees
    batch: TreeBatch  # with its own copy of all that a commit reads
    gone: set[str]  # requests whose KV blocks may have a new owner


class TreeStage(TreeForward):
    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self.uncommitted: list[_Uncommitted] = []
        self.progress = Progress()

    def before_receive(self, scheduled: SchedulerOutput) -> None:
        """vLLM takes a step's samples a fixed number of steps later, which may be too late.

        Once the scheduler has them, it may hand their blocks to any request, as a cached prefix.
        """
        self.progress, queue = Progress.of(scheduled), self.runner.pp_handler.queue
        places = {id(entry.idx_mapping_np): index for index, entry in enumerate(queue) if entry}
        waiting, self.uncommitted = self.uncommitted, []
        for step in waiting:
            if (index := places.get(id(step.slots))) is None:  # vLLM expects no samples
                continue
            if index == 0 or step.number < self.progress.answered:
                self._commit(step, index)
            else:
                step.gone.update(scheduled.finished_req_ids, scheduled.preempted_req_ids or ())
                self.uncommitted.append(step)

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        if self.layout.num_trees:  # vLLM's input ids have room only for the drafts' tokens
            slots = self.batch.tree_idx_mapping
            self.trees.parents[slots, 1:] = parents_of(self.runner.req_states.draft_tokens[slots])
        super().before_forward(batch, slot_mappings)

    def after_stage(self, batch: InputBatch) -> None:
        layout, self.layout = self.layout, NO_TREES
        if not layout.num_trees:
            return
        self.trees.num_trees.zero_()
        kept = self.batch._replace(
            idx_mapping=self.batch.idx_mapping.clone(),
            query_start_loc=self.batch.query_start_loc[: layout.num_trees + 1].clone(),
            slot_mappings=self.slot_mappings[:, : layout.num_tokens].clone(),
        )
        names = batch.req_ids[: layout.num_trees]
        self.uncommitted.append(
            _Uncommitted(self.progress.number, batch.idx_mapping_np, names, kept, set())
        )

    def _commit(self, step: _Uncommitted, index: int) -> None:
        assert self.layers
        handler = self.runner.pp_handler
        handler._post_recvs(index + 1)
        received = handler.queue[index]
        handler.main_stream.wait_event(received.event)
        is_kept = np.array([name not in step.gone for name in step.req_ids], np.int32)
        lengths = async_tensor_h2d(is_kept, device=self.runner.device)
        lengths *= received.num_sampled[: len(lengths)]
        retrace(received.sampled_tokens, lengths, step.batch.tree_idx_mapping, self.trees)
        for kind in self.layers.kinds:
            kind.commit(step.batch, lengths)
