"""Drives a step's verification: prepares the trees' inputs, then keeps only the accepted paths."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from graft.engine.device_counts import DeviceCounts
from graft.experiments import StepHooks
from graft.settings import CHAIN, Settings

from .. import OUTCOMES
from ..layers import Accepted, Split, join_layers
from ..ragged_graphs import RaggedGraphs
from ..sizing import IS_RAGGED, MEAN_NODES
from ..sizing.ragged import RaggedTrees
from ..sizing.tally import tally, tally_outcomes
from .compact import compact_rows
from .grammar.worker import follow_grammars
from .place import place
from .sampler import TreeSampler


class TreeVerifier(StepHooks):
    def __init__(self, runner: GPUModelRunner) -> None:
        self.speculator, self.trees = runner.speculator, runner.speculator.trees
        self.runner, self.model = runner, runner.model
        self.outcomes = DeviceCounts(len(OUTCOMES), device=runner.device)
        self.verified_steps = 0
        self.by_node = None
        if runner.speculator.shape.is_auto:
            self.by_node = DeviceCounts(2, self.trees.size, device=runner.device)
        self.request_states = runner.req_states
        self.kv_slots: Tensor | None = None
        # Otherwise vLLM never clears is_padding.
        self.padding_is_dead = envs.VLLM_MOE_SKIP_PADDING
        self.kinds = join_layers(runner, self.trees)
        self.tree_requests = 0  # in this step
        runner.rejection_sampler = TreeSampler(
            runner.sampler, runner.vllm_config, runner.device, self.trees
        )
        self.masks = follow_grammars(runner, self.trees)
        self.ragged = _ragged_trees(runner)
        self.next_mean: int | None = None  # nodes, of the trees that this step drafts

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        self.speculator.begin_step(scheduled)

    def receive(self, notes: dict[str, Any]) -> None:
        if news := notes.get("memory"):
            self.speculator.take_news(news)
        self.next_mean = notes.get(MEAN_NODES)

    def see_batch(
        self, batch: InputBatch, slot_mappings: Tensor, settings: Settings | None
    ) -> None:
        self.speculator.draft_chains(settings is not None and settings.nodes == CHAIN)
        # A dead row loses its KV slot, and an accepted node may have to move into that slot.
        self.kv_slots = slot_mappings.clone() if batch.num_draft_tokens else None

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        drafts = batch.num_draft_tokens_per_req if batch.num_draft_tokens else None
        self.runner.rejection_sampler.enable_adaptive_verification = self._is_ragged()
        requests = 0 if drafts is None else int(np.count_nonzero(drafts))
        tokens = int(batch.query_start_loc_np[requests])
        rows = 1 if drafts is None else 1 + int(drafts.max())
        assert tokens == requests + batch.num_draft_tokens, "a tree's rows are a root and its nodes"
        self.tree_requests = requests
        for kind in self.kinds:
            kind.split = Split(requests, tokens, requests < batch.num_reqs, rows=rows)
        if requests and self._is_ragged() and batch.has_structured_output_reqs:
            self.runner.draft_tokens_handler.send_shares(batch)
        if requests:
            place(
                batch.input_ids,
                batch.positions,
                batch.query_start_loc,
                batch.idx_mapping[:requests],
                self.request_states.prefill_len.gpu,
                self.trees,
                batch.is_padding if self.padding_is_dead else None,
            )

    def after_sample(
        self,
        batch: InputBatch,
        num_sampled: Tensor,
        hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
    ) -> None:
        for kind in self.kinds:
            kind.split = None
        if self.kv_slots is not None:
            self._commit(batch, self.kv_slots, num_sampled, hidden_states, aux_hidden_states)
        if tuned := self.speculator.tuned:
            tuned.hints, tuned.guesses = self.masks.take_hints(), self.masks.take_guesses()
        mean, self.next_mean = self.next_mean, None
        self.speculator.mean_nodes = mean
        if self.ragged:
            self.ragged.mean = mean or 0
            self.runner.adaptive_verification = self.ragged if mean else None

    def _is_ragged(self) -> bool:
        return self.runner.adaptive_verification is not None

    def _commit(
        self,
        batch: InputBatch,
        kv_slots: Tensor,
        num_sampled: Tensor,
        hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
    ) -> None:
        self.trees.count.zero_()  # a dummy run may replay the same graph
        slots = batch.idx_mapping[: self.tree_requests]
        accepted = Accepted(batch.query_start_loc, slots, num_sampled)
        for kind in self.kinds:
            kind.commit(accepted, kv_slots)
        for_drafter = [
            batch.input_ids,
            batch.positions,
            *(aux_hidden_states or [get_drafter_hidden_states(self.model, hidden_states)]),
        ]
        compact_rows(for_drafter, *accepted, self.trees)
        self._count(accepted)

    def _count(self, accepted: Accepted) -> None:
        tally_outcomes(self.outcomes.totals, accepted.slots, accepted.lengths, self.trees)
        self.outcomes.publish()
        self.verified_steps += self.tree_requests
        if self.by_node:
            ragged = self.ragged if self._is_ragged() else None
            as_equal = (ragged.numbers, ragged.mean) if ragged else None
            tally(self.by_node.totals, *accepted, self.trees, as_equal)
            self.by_node.publish()

    def report(self) -> dict[str, Any]:
        totals = dict(zip(OUTCOMES, self.outcomes.read(), strict=True))
        totals["verified_steps"] = self.verified_steps
        if self.by_node:
            totals |= {"tree": self.by_node.read(), IS_RAGGED: self.ragged is not None}
        return totals


def _ragged_trees(runner: GPUModelRunner) -> RaggedTrees | None:
    """Unequal trees need learned chances."""
    speculator, mode = runner.speculator, runner.cudagraph_manager.cudagraph_mode
    if not (speculator.shape.is_auto and speculator.tuned):
        return None
    # vLLM tells each row's adapter on the CPU.
    if runner.lora_config or not speculator.takes_unequal_trees:
        return None
    sizes = runner.compilation_config.prefill_cudagraph_capture_token_sizes
    ragged = RaggedTrees(
        speculator.tuned.scratch.survival,
        runner.input_buffers.query_start_loc,
        sorted(sizes) if mode == CUDAGraphMode.FULL else [],
        runner.rejection_sampler.most_rows,
    )
    if mode.separate_routine():
        RaggedGraphs(runner, ragged)
    return ragged
