"""Swaps in penalties that follow a node's path. vLLM's would count every earlier draft.

Mirrors vllm.v1.worker.gpu.sample.penalties.PenaltiesState.apply
"""

import copy

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ..trees import Trees
from .penalties_kernel import Penalties, apply_penalties


class TreePenalties:
    def __init__(self, state: PenaltiesState, trees: Trees) -> None:
        self.state, self.trees = state, trees

    def apply(self, logits: Tensor, rows: LogitsContext) -> Tensor:
        state = self.state
        if state.use_penalty[rows.idx_mapping_np].any():
            penalties = Penalties(
                state.repetition_penalty.gpu,
                state.frequency_penalty.gpu,
                state.presence_penalty.gpu,
                state.prompt_bin_mask,
                state.output_bin_counts,
            )
            slots, nodes = rows.expanded_idx_mapping, rows.expanded_local_pos
            apply_penalties(logits, slots, nodes, penalties, self.trees)
        return logits


def with_tree_penalties(sampler: Sampler, trees: Trees) -> Sampler:
    """A shallow copy of the sampler that applies tree penalties, and shares its request state."""
    view = copy.copy(sampler)
    view.logits_processors = [
        TreePenalties(each, trees) if each is sampler.penalties_state else each
        for each in sampler.logits_processors
    ]
    return view
