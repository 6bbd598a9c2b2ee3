"""`TreeRunner` owns a rank's trees, and takes them through `TreeStep` as vLLM's runner calls it.

It holds a step's values between those calls.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams, envs
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.graph_limits import ranks_step_together
from graft.engine.state import RunnerState
from graft.experiments import StepHooks
from graft.settings import Settings

from ..batch import NO_TREES, Layout, Plan, StepResult, TreeBatch
from ..builders.builder import GrammarClues
from ..candidates.answers import unused_owners
from ..candidates.arrivals import Arrival
from ..sizing.layout import RowLimits, lay_out
from ..step import TreeStep
from ..verify.masks import DeviceMasks
from . import lora
from .builders import make_builder
from .config import shape_of
from .drafters.chain import ChainTreeSpeculator
from .drafters.foreign import ForeignDrafter
from .drafters.lookup import LookupSpeculator
from .drafters.speculator import TreeSpeculator
from .grammar.worker import TreeSender
from .graphs import FirstPassGraphs
from .layers import TargetLayers
from .layers.mla import prefills
from .media import MediaRows
from .ranks import from_first_rank
from .sampler import max_chunk_rows
from .scheduler import RESULT, plan_of
from .shares import RowShares


class TreeRunner(StepHooks):
    # These exist once the model runner has a KV cache.
    layers: TargetLayers | None = None  # a path leaves them to vLLM
    limits: RowLimits
    slot_mappings: Tensor
    is_timing = False
    # These are of the step that is under way.
    plan: Plan
    layout: Layout = NO_TREES
    may_share_graph = True
    adapters = np.zeros(1, np.int32)  # each request's LoRA
    batch: TreeBatch
    clues: GrammarClues
    result: StepResult

    @classmethod
    def of(cls, runner: GPUModelRunner) -> "TreeRunner":
        """The first call makes the `TreeRunner`, while vLLM makes the model runner."""
        kept = RunnerState.of(runner).kept
        if cls not in kept:
            kept[cls] = cls(runner)
        trees: TreeRunner = kept[cls]
        return trees

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner, self.shape = runner, shape_of(runner.speculative_config)
        self.drafter: TreeSpeculator | LookupSpeculator | ForeignDrafter = runner.speculator
        if not isinstance(runner.speculator, TreeSpeculator | LookupSpeculator):
            self.drafter = ForeignDrafter(runner, self.shape.depth)
        builder = make_builder(self.shape, runner, self.drafter.temperatures)
        can_share = self.shape.is_auto and self.shape.is_calibrated  # by learned chances
        can_share &= self.drafter.takes_unequal_trees and not self.shape.is_path
        can_share &= not ranks_step_together(runner.vllm_config)
        self.step = TreeStep(builder, self.drafter.temperatures, from_first_rank, can_share)
        self.sender, self.media = TreeSender(runner.device, builder.trees), MediaRows()
        self.unused_owners = unused_owners()
        self.idx_mapping = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)
        self.no_drafts = self.idx_mapping.new_full((runner.max_num_reqs, self.shape.nodes), -1)
        self.is_latent = runner.model_config.use_mla  # which is slow to ask
        self.cu_num_logits = builder.trees.parents.new_zeros(runner.max_num_reqs + 1)
        # A drafter may pad its vocabulary further than the target. Tuned scores leave that out.
        drafted = runner.speculative_config.draft_model_config
        self.may_overshoot = not self.shape.is_calibrated and (
            drafted is not None and drafted.get_vocab_size() > runner.vocab_size
        )
        # Otherwise vLLM never clears is_padding.
        self.padding_is_dead = envs.VLLM_MOE_SKIP_PADDING
        RunnerState.of(runner).survival = self.step.survival
        if isinstance(self.drafter, ChainTreeSpeculator):
            self.drafter.use_graphs(functools.partial(FirstPassGraphs, self))

    def take_layers(self, groups: list[list[AttentionGroup]]) -> list[list[AttentionGroup]]:
        """The groups come back with the metadata builders that trees need."""
        self.layers = TargetLayers(self.runner, groups, self.step.trees, lambda: self.layout)
        return self.layers.groups

    def attach(self) -> None:
        runner = self.runner
        if self.layers:
            self.layers.join(runner)
        self.slot_mappings = torch.zeros_like(runner.block_tables.slot_mappings)
        graphs, manager = [], runner.cudagraph_manager
        if manager.is_shared and not manager.has_room:
            graphs = runner.compilation_config.prefill_cudagraph_capture_token_sizes
        twins = sorted({each.num_tokens for each in manager.twins})
        self.limits = RowLimits(sorted(graphs), max_chunk_rows(runner.vllm_config), twins)
        if self.step.can_share_rows:
            self._shares(Layout(1, 1, 2, 2, 1)).warm_up(self.idx_mapping[:1])

    @contextmanager
    def capturing(self, layout: Layout) -> Iterator[None]:
        """While a CUDA graph is captured, the layers see its layout."""
        before, self.layout = self.layout, layout
        try:
            yield
        finally:
            self.layout = before

    @contextmanager
    def timing(self) -> Iterator[None]:
        """A dummy run then does a real step's work, in its graph's own layout."""
        self.is_timing = True
        yield
        self.is_timing, self.layout = False, NO_TREES

    def end_warm_up(self) -> None:
        self.step.builder.reset()
        if self.runner.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self.step.graphs.start(self.runner.device)

    def new_weights(self) -> None:
        self.step.builder.forget()

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        self.drafter.begin_step(scheduled)
        self.plan, self.clues = plan_of(scheduled), GrammarClues()
        if self.plan.idle_nodes is not None:
            RunnerState.of(self.runner).idle_rows = self.plan.idle_nodes + 1
        self.may_share_graph = not self.media.are_in(scheduled)
        if self.is_latent and self.runner.cudagraph_manager.is_shared:
            self.may_share_graph &= not prefills.is_too_large(scheduled, self.runner.vllm_config)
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

    def order_batch(self, scheduled: SchedulerOutput, req_ids: list[str]) -> list[str]:
        if self.runner.lora_config and self.plan.mean_nodes:
            num_trees = sum(map(bool, scheduled.scheduled_spec_decode_tokens.values()))
            req_ids, self.adapters = lora.by_adapter(self.runner, req_ids, num_trees)
        return req_ids

    def count_tokens(self, num_reqs: int, num_tokens: int, num_drafts: np.ndarray | None) -> int:
        self.layout = lay_out(num_reqs, num_tokens, num_drafts, self.plan.mean_nodes, self.limits)
        if num_drafts is None or not self.layout.mean_nodes:
            return num_tokens
        return num_tokens - int(num_drafts.sum()) + self.layout.num_nodes

    def see_graph(self, is_shared: bool) -> None:
        self.layout = self.layout._replace(is_on_device=is_shared)

    def share_rows(self, stock: Any) -> Any:
        return self._shares(self.layout) if self.layout.mean_nodes else stock

    def lora_inputs(self, batch: InputBatch, stock: Any) -> Any:
        if not self.layout.mean_nodes:
            return stock
        return lora.lora_inputs(self.runner, batch, self.layout.num_nodes)

    def see_batch(
        self, batch: InputBatch, slot_mappings: Tensor, settings: Settings | None
    ) -> None:
        layout, requests = self.layout, self.runner.req_states
        assert batch.query_start_loc_np[layout.num_trees] == layout.num_tokens, "trees come first"
        if layout.num_trees:  # a dead row loses its KV slot, into which an accepted node may move
            self.slot_mappings[:, : layout.num_tokens] = slot_mappings[:, : layout.num_tokens]
        idx_mapping = self.idx_mapping[: batch.num_reqs]
        if layout.num_trees or self.plan.nodes or batch.has_structured_output_reqs:  # a stage runs
            idx_mapping.copy_(batch.idx_mapping)
        self.batch = TreeBatch(
            self.plan,
            layout,
            idx_mapping,
            batch.query_start_loc,
            batch.seq_lens,
            batch.input_ids,
            batch.positions,
            batch.is_padding if self.padding_is_dead else None,
            self.slot_mappings,
            requests.all_token_ids.gpu,
            requests.total_len.gpu,
            requests.last_sampled_tokens,
        )

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        if self.layout.num_trees and self.layout.mean_nodes and batch.has_structured_output_reqs:
            self.sender.send_shares(batch)
        self.step.place(self.batch, self.runner.req_states.prefill_len.gpu)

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
        self.result = self.step.commit(self.batch, num_sampled, kinds, states)
        if self.layout.num_trees and (estimator := self.drafter.acceptance_estimator):
            num_rejected = (batch.cu_num_logits.diff() - num_sampled) * (num_sampled > 0)
            verdict = self.step.grade_chain(self.batch, num_sampled, num_rejected)
            estimator.step(self.batch.idx_mapping, *verdict)

    def report(self) -> dict[str, Any]:
        return {RESULT: self.result, **self.result.counters}

    def after_draft(self, batch: InputBatch, num_sampled: Tensor, drafts: Tensor) -> Tensor:
        self.layout, plan = NO_TREES, self.plan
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

    def _shares(self, layout: Layout) -> RowShares:
        starts = (self.runner.input_buffers.query_start_loc, self.cu_num_logits)
        if self.runner.lora_config:
            return lora.AdapterShares(self.adapters, self.step, layout, *starts)
        return RowShares(self.step, layout, *starts)


def _temperature(params: SamplingParams) -> float:
    """Drafts are ranked at this temperature: 0 if a tight filter makes the target nearly greedy."""
    is_tight = params.top_k == 1 or params.top_p < 0.5 or params.min_p > 0.5
    return 0.0 if is_tight else params.temperature
