"""`Cut` picks the drafts to cut in a step, and hides them from the experts, cache and sampler.

A draft that is cut is called dead: it keeps its row in the batch, but cannot be accepted.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from graft.engine.device_counts import DeviceCounts
from graft.engine.state import LayerState, RunnerState, SamplerState
from graft.experiments import StepHooks
from graft.settings import DEFAULT_UNCUT_EVERY, Settings

from .auto import AutoThreshold
from .dead_rows import clear_dead_rows, moe_layers, needs_clearing
from .estimator import Estimator
from .limits import has_learned_chances
from .marks import mark_dead
from .step_log import StepLog


class Cut(StepHooks):
    def __init__(self, runner: GPUModelRunner, boot: Settings) -> None:
        self.boot, self.has_learned_chances = boot, has_learned_chances(boot)
        # Only a draft model has one. Tuned scores need none.
        self.estimator: Estimator | None = getattr(runner.speculator, "acceptance_estimator", None)
        self.clears_rows = needs_clearing(runner.model_config, boot)
        for layer in moe_layers(runner.model) if self.clears_rows else []:
            LayerState.of(layer).after_experts = clear_dead_rows
        self.survival = RunnerState.of(runner).survival
        SamplerState.of(runner.sampler).before_verify = self.withdraw_dead_drafts
        self.auto = AutoThreshold(runner.model_config, runner.device)
        self.steps = 0  # with drafts
        self.dead: Tensor | None = None  # [logit rows], in a cut step
        self.live_drafts: Tensor | None = None  # [requests], in a cut step
        self.dead_drafts = DeviceCounts(1, device=runner.device)
        totals = self.dead_drafts.totals
        nothing = totals.new_zeros(2)
        compiled = (nothing.float(), nothing.int(), nothing, nothing.int(), nothing.bool())
        mark_dead(*compiled, totals)  # warm-up may cut no step
        self.verified_steps = 0  # of each request
        self.log = None
        if boot.trunc_log and get_tp_group().is_first_rank:
            self.log = StepLog(boot.trunc_log, self.estimator)

    def see_batch(
        self, batch: InputBatch, slot_mappings: Tensor, settings: Settings | None
    ) -> None:
        self.dead = self.live_drafts = None
        if batch.num_draft_tokens:
            self.steps += 1
            self.verified_steps += int(np.count_nonzero(batch.num_draft_tokens_per_req))
            if (margins := self._margins(batch, settings or self.boot)) is not None:
                # The routers send a padding row to expert -1.
                rows = (batch.cu_num_logits, batch.logits_indices, batch.input_ids)
                marks = (batch.is_padding, self.dead_drafts.totals)
                self.dead, self.live_drafts = mark_dead(margins, *rows, *marks)
                self.dead_drafts.publish()
        if self.estimator:
            self.estimator.is_learning = batch.num_draft_tokens > 0 and self.dead is None
        if self.log and batch.num_draft_tokens:
            self.log.begin(self.steps, self.dead is not None, batch)

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        self.auto.begin_forward()
        if self.dead is not None and not self.clears_rows:
            slot_mappings.masked_fill_(batch.is_padding, -1)

    def withdraw_dead_drafts(self, logits: Tensor, drafts: Tensor) -> None:
        """The sampler stops at a draft of -1, and samples there from the target alone."""
        if self.dead is not None:
            drafts.masked_fill_(self.dead, -1)
            logits.masked_fill_(self.dead[:, None], 0)

    def count_verified(self, num_verified: Tensor) -> Tensor:
        return num_verified if self.live_drafts is None else self.live_drafts

    def after_sample(
        self,
        batch: InputBatch,
        num_sampled: Tensor,
        hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
    ) -> None:
        self.auto.end_forward()
        if self.log and batch.num_draft_tokens:
            self.log.end(batch, self.live_drafts, num_sampled)

    def report(self) -> dict[str, Any]:
        return {"dead_drafts": self.dead_drafts.read()[0], "verified_steps": self.verified_steps}

    def _margins(self, batch: InputBatch, settings: Settings) -> Tensor | None:
        """Each logit row gets how far it is above the cut. An uncut step gets None."""
        draft = batch.expanded_local_pos  # row 0 holds the last sampled token
        if settings.live is not None:
            return float(settings.live) - draft
        is_auto = settings.trunc == "auto"
        # A tree's chances learn from the token that follows each accepted node, be it cut or not.
        needs_uncut = not (is_auto and self.has_learned_chances)
        is_due = self.steps % (settings.uncut_every or DEFAULT_UNCUT_EVERY) == 0
        if not settings.trunc or (needs_uncut and is_due):
            return None
        if (survival := self.survival) is None:
            assert self.estimator
            survival = self.estimator.predictions.cumprod(1)
        chances = survival[batch.expanded_idx_mapping, draft - 1]
        threshold = self.auto.pick(batch, chances) if is_auto else settings.trunc
        # Ranks that cut differently would sum the outputs of different sets of experts.
        margins: Tensor = get_tp_group().broadcast(chances - threshold)
        return margins
