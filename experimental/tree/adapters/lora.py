"""vLLM tells each row's adapter on the host, so trees share rows only within an adapter.

Mirrors vllm.v1.worker.gpu.lora_utils.LoraState.make_lora_inputs
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..sizing.layout import even_shares, groups_of
from .shares import RowShares


def by_adapter(
    runner: GPUModelRunner, req_ids: list[str], num_trees: int
) -> tuple[list[str], np.ndarray]:
    """The trees still come first, and those of one adapter together. Their adapters come too."""
    slots, adapters = runner.req_states.req_id_to_index, runner.lora_state.lora_ids
    trees = sorted(req_ids[:num_trees], key=lambda name: adapters[slots[name]])
    ordered = trees + req_ids[num_trees:]
    return ordered, adapters[[slots[name] for name in ordered]]


class AdapterShares(RowShares):
    def __init__(self, adapters: np.ndarray, *arguments: Any) -> None:
        """`adapters` has each request's, in the batch's order."""
        super().__init__(*arguments)
        self.adapters = adapters

    def groups(self, device: torch.device) -> Tensor:
        shares = even_shares(self.counts[:, 0], self.layout.num_nodes)
        groups: Tensor = async_tensor_h2d(groups_of(self.adapters, shares), device, torch.int32)
        return groups


def lora_inputs(runner: GPUModelRunner, batch: InputBatch, num_nodes: int) -> Any:
    """Each adapter has as many rows as if the shares were even."""
    offered = batch.num_draft_tokens_per_req
    shares = even_shares(offered, num_nodes)
    rows = (batch.num_scheduled_tokens - offered + shares, shares + 1)
    return runner.lora_state.make_lora_inputs(batch.req_ids, batch.idx_mapping_np, *rows)
