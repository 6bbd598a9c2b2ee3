"""vLLM's drafters, extended to keep their runner-up tokens and to propose trees."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from .config import drafter_config, shape_of
from .fallback import chain_reason
from .kernels.best_first import build_best_first
from .kernels.star import build_star
from .kernels.survival import Odds, grade_chain, predict_survival
from .kernels.trees import Choices, Trees

_BUILDERS = {"best-first": build_best_first, "star": build_star}


class TreeSpeculator(DraftModelSpeculator):
    """Goes before a stock speculator among a class's bases."""

    vllm_config: VllmConfig  # the drafter's view, with K drafts

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.engine_config = vllm_config
        self.shape = shape = shape_of(vllm_config.speculative_config)
        super().__init__(drafter_config(vllm_config), device)
        self.trees = Trees.allocate(self.max_num_reqs, shape.nodes, shape.depth, device)
        self.odds = Odds.like(self.trees)
        size = (self.max_num_reqs, shape.depth, min(shape.choices, self.vocab_size))
        self.choices = Choices(
            tokens=torch.zeros(size, dtype=torch.int64, device=device),
            scores=torch.zeros(size, dtype=torch.float32, device=device),
        )

    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        # Loading validates the configuration again, and its CUDA graph sizes were made for N.
        own, self.vllm_config = self.vllm_config, self.engine_config
        model = super().load_draft_model(*args)
        self.vllm_config = own
        return model

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        is_chain = chain_reason(new_req_data.sampling_params) is not None
        self.trees.is_chain[req_index].fill_(is_chain)

    def propose(
        self,
        input_batch: InputBatch,
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """[requests, N] tokens, with -1 for a dead node."""
        depth = 0 if num_speculative_tokens == 0 else self.shape.depth
        super().propose(input_batch, *args, num_speculative_tokens=depth, **kwargs)
        slots = input_batch.idx_mapping
        drafts = _BUILDERS[self.shape.builder](self.choices, self.trees, slots)
        if self.acceptance_estimator is not None:
            predictions = self.acceptance_estimator.predictions
            predict_survival(drafts, self.choices, predictions, slots, self.trees, self.odds)
        return drafts

    def draft_survival(self) -> Tensor:
        """[slots, N]: each node's chance to be accepted. Needs an acceptance estimator."""
        return self.odds.survival[:, 1:]

    def observe_verification(
        self, slots: Tensor, num_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        """The estimator predicts a chain, so it is graded on the chain of first choices."""
        if self.acceptance_estimator is not None:
            verdict = grade_chain(slots, num_sampled, num_rejected, self.trees, self.odds)
            super().observe_verification(slots, *verdict)

    def sample_draft(
        self,
        hidden_states: Tensor,
        positions: Tensor,
        slots: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Drafts greedily, and keeps the runners-up. Runs inside the drafter's CUDA graph."""
        logits = self.compute_draft_logits(hidden_states, 0)
        self._maybe_predict_acceptance(logits, slots, draft_step)
        tokens = logits.topk(self.choices.tokens.shape[-1]).indices
        scores = logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens)
        for kept, new in zip(self.choices, (tokens, scores), strict=True):
            if draft_step.dim() == 0:  # one depth of every request
                kept[: len(new)].index_copy_(1, draft_step.view(1), new.unsqueeze(1))
            else:  # every depth of every request
                kept.flatten(0, 1)[: len(new)] = new
        return tokens[:, 0]


class DFlashTreeSpeculator(TreeSpeculator, DFlashSpeculator):
    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # The drafter takes in the target's rows, of which a tree has N + 1.
        return min(num_reqs * (self.shape.nodes + 1), self.max_num_tokens)


class StandaloneTreeSpeculator(TreeSpeculator, StandaloneARSpeculator):
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        # The first pass takes in the target's N + 1 rows and the newly sampled token.
        rows = self.engine_config.get_decode_cudagraph_query_lens(self.shape.nodes + 2)
        self.prefill_cudagraph_manager = SpeculatorCudaGraphManager(
            self.vllm_config, self.device, cudagraph_mode, rows
        )
