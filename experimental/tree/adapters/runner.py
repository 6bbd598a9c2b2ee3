"""`TreeRunner` owns a rank's trees, and takes them through `TreeStep` as vLLM's runner calls it.

It holds a step's values between those calls.

Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner._get_num_drafted_and_verified
"""

import functools
from typing import Any

import numpy as np
from torch import Tensor
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from graft.engine.graph_limits import ranks_step_together
from graft.engine.state import RunnerState

from ..batch import NO_TREES, Layout, StepResult
from ..builders.builder import GrammarClues
from ..candidates.answers import unused_owners
from ..candidates.arrivals import Arrival
from ..sizing.tally import count_drafts
from ..step import TreeStep
from ..verify.masks import DeviceMasks
from . import lora
from .builders import make_builder
from .drafters.chain import ChainTreeSpeculator
from .drafters.foreign import ForeignDrafter
from .drafters.lookup import LookupSpeculator
from .drafters.speculator import TreeSpeculator
from .forward import TreeForward
from .grammar.worker import TreeSender
from .graphs import FirstPassGraphs
from .ranks import from_first_rank
from .repeats import Repeats
from .scheduler import RESULT, is_planned
from .shares import RowShares


class TreeRunner(TreeForward):
    # These are of the step that is under way.
    adapters = np.zeros(1, np.int32)  # each request's LoRA
    clues: GrammarClues
    result: StepResult

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self.drafter: TreeSpeculator | LookupSpeculator | ForeignDrafter = runner.speculator
        if not isinstance(runner.speculator, TreeSpeculator | LookupSpeculator):
            self.drafter = ForeignDrafter(runner, self.shape.depth)
        builder = make_builder(self.shape, self.trees, runner, self.drafter.temperatures)
        can_share = self.shape.is_auto and self.shape.is_calibrated  # by learned chances
        can_share &= self.drafter.takes_unequal_trees and not self.shape.is_path
        self.can_share_rows = can_share and not (
            runner.use_pp or ranks_step_together(runner.vllm_config)
        )
        self.step = TreeStep(builder, self.drafter.temperatures, from_first_rank)
        self.sender, self.unused_owners = TreeSender(runner.device, self.trees), unused_owners()
        self.no_drafts = self.idx_mapping.new_full((runner.max_num_reqs, self.shape.nodes), -1)
        self.undrafted: list[str] = []  # the last step's requests, if it skipped the drafter
        self.cu_num_logits = self.trees.parents.new_zeros(runner.max_num_reqs + 1)
        # A drafter may pad its vocabulary further than the target. Tuned scores leave that out.
        drafted = runner.speculative_config.draft_model_config
        self.may_overshoot = not self.shape.is_calibrated and (
            drafted is not None and drafted.get_vocab_size() > runner.vocab_size
        )
        self.lacks_warm_up = not runner.vllm_config.kernel_config.enable_jit_warmup
        RunnerState.of(runner).survival = self.step.survival
        if isinstance(self.drafter, ChainTreeSpeculator):
            self.drafter.use_graphs(functools.partial(FirstPassGraphs, self))

    def attach(self) -> None:
        super().attach()
        state, self.repeats = RunnerState.of(self.runner), Repeats(self.runner, self.step.graphs)
        state.repeat_inputs, state.repeat_slots = self.repeat_inputs, lambda: self.repeats.slots
        state.count_drafts = self.count_drafts
        if self.can_share_rows:
            self._shares(Layout(1, 1, 2, 2, 1)).warm_up(self.idx_mapping[:1])

    def end_warm_up(self) -> None:
        self.step.builder.reset()
        self._start_graphs()

    def new_weights(self) -> None:
        self.step.builder.forget()

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        super().begin_step(scheduled)
        if self.lacks_warm_up and is_planned(scheduled):
            self._start_graphs()
        self.drafter.begin_step(scheduled)
        self.clues = GrammarClues()
        if self.plan.idle_nodes is not None:
            RunnerState.of(self.runner).idle_rows = self.plan.idle_nodes + 1
        slots = self.runner.req_states.req_id_to_index
        seeds = self.runner.sampler.sampling_states.seeds.np
        owners = self.plan.memory.owners if self.plan.memory else {}
        arrivals = [
            Arrival(
                slots[new.req_id],
                _temperature(new.sampling_params),
                owners.get(new.req_id) or next(self.unused_owners),
                int(seeds[slots[new.req_id]]),
            )
            for new in scheduled.scheduled_new_reqs
        ]
        self.step.begin(self.plan, arrivals)
        if arrivals:  # one may have the name of a request that was preempted
            self.undrafted = []

    def order_batch(self, scheduled: SchedulerOutput, req_ids: list[str]) -> list[str]:
        if self.runner.lora_config and self.plan.mean_nodes:
            num_trees = sum(map(bool, scheduled.scheduled_spec_decode_tokens.values()))
            req_ids, self.adapters = lora.by_adapter(self.runner, req_ids, num_trees)
        return req_ids

    def repeat_inputs(
        self, requests: BatchReqState, graph: BatchExecutionDescriptor
    ) -> InputBatch | None:
        return self.repeats.batch(requests, graph, bool(self.layout.mean_nodes))

    def share_rows(self, stock: Any) -> Any:
        return self._shares(self.layout) if self.layout.mean_nodes else stock

    def lora_inputs(self, batch: InputBatch, stock: Any) -> Any:
        if not self.layout.mean_nodes:
            return stock
        return lora.lora_inputs(self.runner, batch, self.layout.num_nodes)

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        self.repeats.last = batch
        if self.layout.num_trees and self.layout.mean_nodes and batch.has_structured_output_reqs:
            self.sender.send_shares(batch)
        super().before_forward(batch, slot_mappings)

    def apply_masks(self, logits: Tensor, cu_num_logits: Tensor, masks: DeviceMasks) -> None:
        self.clues = self.step.mask(self.batch, logits, cu_num_logits, masks)

    def after_sample(
        self,
        batch: InputBatch,
        num_sampled: Tensor,
        hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
    ) -> None:
        kinds, states = [], []  # a path's accepted rows are in place already
        if self.layers:
            kinds, model = self.layers.kinds, self.runner.model
            states = aux_hidden_states or [get_drafter_hidden_states(model, hidden_states)]
        self.step.commit(self.batch, num_sampled, kinds, states)
        counts = self.step.counts.read()
        self.result = StepResult(self.batch.layout.num_nodes, self.can_share_rows, *counts)
        if self.layout.num_trees and (estimator := self.drafter.acceptance_estimator):
            num_rejected = (batch.cu_num_logits.diff() - num_sampled) * (num_sampled > 0)
            verdict = self.step.grade_chain(self.batch, num_sampled, num_rejected)
            estimator.step(self.batch.idx_mapping, *verdict)

    def count_drafts(self, batch: InputBatch) -> tuple[Tensor, Tensor]:
        drafts = self.runner.req_states.draft_tokens
        return count_drafts(drafts, batch.idx_mapping, batch.cu_num_logits)

    def report(self) -> dict[str, Any]:
        return {RESULT: self.result, **self.result.counters}

    def skip_drafter(
        self,
        batch: InputBatch,
        slot_mappings: dict[str, Tensor],
        aux_hidden_states: list[Tensor] | None,
    ) -> bool:
        """At 0 nodes the CPU is often the limit, so such a step does as little as it can."""
        states = (batch, slot_mappings, aux_hidden_states or [], self.step.graphs)
        if self.plan.nodes or batch.num_draft_tokens or not self.drafter.put_off(*states):
            return False
        if batch.req_ids != self.undrafted:
            self.runner.req_states.draft_tokens.index_fill_(0, batch.idx_mapping, -1)
            self.sender.set_draft_tokens(batch, self.no_drafts[: batch.num_reqs, :0])
        self.layout, self.undrafted = NO_TREES, batch.req_ids
        return True

    def after_draft(self, batch: InputBatch, num_sampled: Tensor, drafts: Tensor) -> Tensor:
        self.layout, self.undrafted, plan = NO_TREES, [], self.plan
        if not plan.nodes:
            return self.no_drafts[: batch.num_reqs]
        if isinstance(self.drafter, ForeignDrafter):
            self.drafter.take(drafts, plan.nodes)
        max_depth = plan.next_mean_nodes or plan.nodes
        candidates = self.drafter.candidates(batch.num_reqs, max_depth, self.step.graphs)
        drafts = self.step.build(self.batch, candidates, self.clues)
        if self.may_overshoot:
            drafts.masked_fill_(drafts >= self.runner.vocab_size, -1)
        return drafts

    def send_drafts(self, batch: InputBatch, drafts: Tensor) -> Tensor:
        return drafts if self.shape.is_path else self.sender.with_parents(batch, drafts)

    def _start_graphs(self) -> None:
        self.lacks_warm_up = False
        if self.runner.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self.step.graphs.start(self.runner.device)

    def _shares(self, layout: Layout) -> RowShares:
        starts = (self.runner.input_buffers.query_start_loc, self.cu_num_logits)
        if self.runner.lora_config:
            return lora.AdapterShares(self.adapters, self.step, layout, *starts)
        return RowShares(self.step, layout, *starts)


def _temperature(params: SamplingParams) -> float:
    """Drafts are ranked at this temperature: 0 if a tight filter makes the target nearly greedy."""
    is_tight = params.top_k == 1 or params.top_p < 0.5 or params.min_p > 0.5
    return 0.0 if is_tight else params.temperature
