"""Where trees share their rows, `RowShares` lays out the batch for vLLM's model runner.

The runner calls these two methods of its adaptive verification, which does the same for chains.

Mirrors vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager.compact_batch
Mirrors vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager.reallocate_drafts
Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner.prepare_inputs
"""  # noqa: E501

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from ..batch import Layout
from ..step import TreeStep


class RowShares:
    def __init__(
        self, step: TreeStep, layout: Layout, query_start_loc: Tensor, cu_num_logits: Tensor
    ) -> None:
        self.step, self.layout = step, layout
        self.query_start_loc, self.cu_num_logits = query_start_loc, cu_num_logits  # both written

    def compact_batch(
        self,
        num_draft_tokens_per_req: np.ndarray,
        num_scheduled_tokens: np.ndarray,
        cu_num_logits_np: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """These lengths are placeholders. The real ones are on the device, with the same sum."""
        offered, others = num_draft_tokens_per_req, num_scheduled_tokens - num_draft_tokens_per_req
        self.counts = np.stack([offered, others, np.zeros_like(others)], 1)
        requests, trees = np.arange(len(offered) + 1, dtype=np.int32), max(1, self.layout.num_trees)
        ends = np.minimum(requests, trees) * self.layout.num_nodes // trees
        return others + np.diff(ends), ends + requests

    def reallocate_drafts(self, idx_mapping: Tensor) -> tuple[Tensor, Tensor, int, None]:
        counts = async_tensor_h2d(self.counts, idx_mapping.device, torch.int32)
        starts = (self.query_start_loc, self.cu_num_logits)
        self.step.share(self.layout, idx_mapping, counts, *starts, self.groups(idx_mapping.device))
        cu_num_logits = self.cu_num_logits[: len(idx_mapping) + 1]
        return cu_num_logits, self.query_start_loc, self.layout.num_nodes, None

    def groups(self, device: torch.device) -> Tensor | None:
        """Without LoRA, all requests compete for the rows."""
        return None

    def warm_up(self, idx_mapping: Tensor) -> None:
        """One tree of one node compiles the kernels."""
        self.counts = np.array([[1, 1, 0]], np.int32)
        self.reallocate_drafts(idx_mapping)
