"""Under `--nodes auto`, gives a step one budget of rows in place of one size for every tree.

The scheduler makes room for several times the mean size in each request. The CPU then settles the
total, and the GPU the shares. vLLM's model runner does the same for chains, so this takes the place
of its adaptive verification, in the steps that need it.

Mirrors vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager.get_num_tokens
Mirrors vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager.compact_batch
Mirrors vllm.v1.worker.gpu.spec_decode.adaptive_verification.AdaptiveVerificationManager.reallocate_drafts
Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner.prepare_inputs
"""  # noqa: E501

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

from .shares import share_rows

_LEAST_SHARE = 0.75  # of the rows wanted, that may be kept in order to fit a smaller graph


def fill_graph(wanted: int, others: int, graphs: Sequence[int]) -> int:
    """The number of draft rows near `wanted` that, with the other rows, needs no padding."""
    if not graphs or wanted + others > graphs[-1]:
        return wanted
    fits = [size - others for size in graphs if size - others >= _LEAST_SHARE * wanted]
    return min(fits, key=lambda rows: abs(rows - wanted))


class RaggedTrees(AdaptiveVerificationManager):
    def __init__(
        self, chances: Tensor, row_starts: Tensor, graphs: Sequence[int], most_logits: int
    ) -> None:
        """`graphs` has the tokens of each CUDA graph that serves any batch."""
        self.chances, self.row_starts = chances, row_starts
        self.graphs, self.most_logits = graphs, most_logits  # vLLM must take the logits at once
        self.logit_starts = torch.zeros_like(row_starts)
        self.numbers = torch.zeros_like(chances, dtype=torch.int32)
        self.mean = self.budget = 1
        self.exact_mean = 0  # the mean, if the step is all trees and has just their rows
        self.counts = np.array([[1, 1, 0]], np.int32)
        self.reallocate_drafts(row_starts.new_zeros(1, dtype=torch.int64))  # compiles

    def add_request(self, req_idx: int) -> None: ...

    def record_confidences(self, confidence_probs: Tensor, input_batch: InputBatch) -> None: ...

    def get_num_tokens(
        self, scheduled_tokens: np.ndarray, scheduled_drafts: np.ndarray, slots: np.ndarray
    ) -> int:
        offered, trees = int(scheduled_drafts.sum()), int(np.count_nonzero(scheduled_drafts))
        others = int(scheduled_tokens.sum()) - offered
        wanted = max(trees, fill_graph(self.mean * trees, others, self.graphs))
        budget = min(wanted, offered, self.most_logits - len(slots))
        if trees and not self.graphs:  # FlashMLA would take trees of uneven counts for prefills
            budget -= budget % trees
        self.budget = budget if budget >= trees else 0  # attention counts on two rows a tree
        is_exact = len(slots) == trees and self.budget == self.mean * trees
        self.exact_mean = self.mean if is_exact else 0
        return others + self.budget

    def refill_draft_budget(
        self, batch_desc: Any, dp_sync_state: Any, num_tokens: int, *, decode_graph_eligible: bool
    ) -> int:
        """The budget is final. Only ranks that step together get a graph with rows to spare."""
        return num_tokens

    def compact_batch(
        self,
        num_draft_tokens_per_req: np.ndarray,
        num_scheduled_tokens: np.ndarray,
        cu_num_logits_np: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Even shares, of which only the totals are true. The trees come first."""
        offered, others = num_draft_tokens_per_req, num_scheduled_tokens - num_draft_tokens_per_req
        self.counts = np.stack([offered, others, np.zeros_like(others)], 1)
        trees = max(1, int(np.count_nonzero(offered)))
        ends = np.minimum(np.arange(len(offered) + 1, dtype=np.int32), trees) * self.budget // trees
        return others + np.diff(ends), ends + np.arange(len(ends), dtype=np.int32)

    def reallocate_drafts(self, idx_mapping: Tensor) -> tuple[Tensor, Tensor, int, None]:
        counts = async_tensor_h2d(self.counts, idx_mapping.device, torch.int32)
        sizes = (max(1, int(self.counts[:, 0].max())), self.budget, self.mean)
        starts = (self.row_starts, self.logit_starts)
        share_rows(self.chances, idx_mapping, counts, *sizes, self.numbers, *starts)
        return self.logit_starts[: len(idx_mapping) + 1], self.row_starts, self.budget, None
