"""`TreeSpeculator` makes one of vLLM's speculators keep its runner-up tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from ...candidates.choices import Candidates, Choices
from ...candidates.shortlist import shortlist
from ...noise import Noise
from ...stage_graphs import StageGraphs
from ..config import drafter_config, shape_of


class TreeSpeculator(DraftModelSpeculator):
    """A subclass lists it before vLLM's speculator. `propose` fills `choices` and `follows`."""

    vllm_config: VllmConfig  # the drafter's view, with K drafts
    takes_unequal_trees = True  # whose sizes only the device knows

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.engine_config, self.shape = vllm_config, shape_of(vllm_config.speculative_config)
        super().__init__(drafter_config(vllm_config), device)
        # By slot, and filled by the caller: the temperature at which to rank a request's tokens.
        self.temperatures = torch.zeros(self.max_num_reqs, device=device)
        self.choices, self.follows = self.allocate_choices()
        self.noise = Noise(
            gumbel_noised_argmax, self.temperatures, self.seeds, self.use_fp64_gumbel
        )

    def allocate_choices(self) -> tuple[Choices, Tensor | None]:
        size = (self.max_num_reqs, self.shape.depth, min(self.shape.choices, self.vocab_size))
        return Choices.allocate(size, self.device), None

    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        # Loading validates the configuration again, and its CUDA graph sizes were made for N.
        own, self.vllm_config = self.vllm_config, self.engine_config
        model = super().load_draft_model(*args)
        self.vllm_config = own
        return model

    def begin_step(self, step: SchedulerOutput) -> None:
        """The runner calls this before the step reuses any KV block."""

    def put_off(
        self,
        batch: InputBatch,
        slot_mappings: dict[str, Tensor],
        states: list[Tensor],  # the target's, that the drafter reads
        graphs: StageGraphs,
    ) -> bool:
        """The step has no drafts and wants none. True means that it needs no `propose` either."""
        return False

    def propose(
        self,
        input_batch: InputBatch,
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """vLLM asks for N drafts, or for none. The drafter runs to its own depth, or not at all."""
        # A dummy run has all the requests that its CUDA graph takes, unless ranks agree on fewer.
        is_unbounded = kwargs.get("dummy_run") and not kwargs.get("dp_sync_state")
        # vLLM's warm-up also ignores the scheduler's limit on the requests that a drafter can take.
        is_too_many = input_batch.num_reqs * self.num_query_per_req > self.max_num_tokens
        if is_too_many or (is_unbounded and not self._has_room_for(input_batch)):
            return self.draft_tokens[: input_batch.num_reqs]
        # A MoE's data-parallel ranks all run the drafter if any of them wants drafts.
        ranks = kwargs.get("dp_sync_state")
        is_skipped = ranks.skip_drafts if ranks else num_speculative_tokens == 0
        depth = 0 if is_skipped else self.shape.depth
        return super().propose(input_batch, *args, num_speculative_tokens=depth, **kwargs)

    def candidates(self, num_reqs: int, max_depth: int, graphs: StageGraphs) -> Candidates:
        """The last `propose` drafted these. The caller has little use for any past `max_depth`."""
        estimator = self.acceptance_estimator
        predictions = None if estimator is None else estimator.predictions
        return Candidates(self.choices, self.follows, self.temperatures, predictions=predictions)

    def observe_verification(
        self, idx_mapping: Tensor, num_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        """A tree's counts are ignored. `TreeRunner` gives the estimator those of the chain."""

    def _has_room_for(self, batch: InputBatch) -> bool:
        added = batch.num_reqs * self.vllm_config.speculative_config.max_num_new_slots_for_drafting
        rows = max(batch.num_tokens, batch.num_reqs * self.num_query_per_req)
        return bool(rows + added <= self.max_num_tokens)

    def sample_draft(
        self,
        hidden_states: Tensor,
        positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: None = None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        """The first choice is drafted and the rest kept, inside the drafter's CUDA graph."""
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        self._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        tokens, scores = self.rank(logits, idx_mapping, positions)
        for kept, new in zip(self.choices, (tokens, scores), strict=True):
            if draft_step.dim() == 0:  # one depth of every request
                kept[: len(new)].index_copy_(1, draft_step.view(1), new.unsqueeze(1))
            else:  # every depth of every request
                kept.flatten(0, 1)[: len(new)] = new
        return tokens[:, 0].contiguous()  # vLLM's kernels take no stride

    def rank(self, logits: Tensor, idx_mapping: Tensor, positions: Tensor) -> Choices:
        """Each row's best tokens are returned with their log-probabilities."""
        count = self.choices.tokens.shape[-1]
        if self.shape.is_tuned:
            return shortlist(logits, count, idx_mapping, positions, self.noise)
        tokens = logits.topk(count).indices
        return Choices(tokens, logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens))
