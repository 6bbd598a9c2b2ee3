"""`TreeForward` takes a rank's trees through the target's layers, and through its CUDA graphs.

Every stage of a pipeline does this much. `TreeRunner` adds what only the last one does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from graft.engine.state import RunnerState
from graft.experiments import StepHooks
from graft.settings import Settings

from ..batch import NO_TREES, Layout, Plan, TreeBatch
from ..sizing.layout import RowLimits, lay_out
from ..trees import Trees
from ..verify.place import place
from .config import shape_of
from .layers import TargetLayers
from .layers.mla import prefills
from .media import MediaRows
from .sampler import max_chunk_rows
from .scheduler import plan_of


class TreeForward(StepHooks):
    can_share_rows = False
    # These exist once the model runner has a KV cache.
    layers: TargetLayers | None = None  # a path leaves them to vLLM
    limits: RowLimits
    slot_mappings: Tensor
    is_timing = False
    # These are of the step that is under way.
    plan: Plan
    layout: Layout = NO_TREES
    may_share_graph = True
    captured_rows: int | None = None  # of one request, that vLLM's kernels in the graph expect
    batch: TreeBatch

    @classmethod
    def of(cls, runner: GPUModelRunner) -> Self:
        """The first call makes the object, while vLLM makes the model runner."""
        kept = RunnerState.of(runner).kept
        if cls not in kept:
            kept[cls] = cls(runner)
        own: Self = kept[cls]
        return own

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner, self.shape = runner, shape_of(runner.speculative_config)
        sizes = (runner.max_num_reqs, self.shape.nodes, self.shape.max_depth)
        self.trees, self.media = Trees.allocate(*sizes, runner.device), MediaRows()
        self.idx_mapping = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)
        self.is_latent = runner.model_config.use_mla  # which is slow to ask
        # Otherwise vLLM never clears is_padding.
        self.padding_is_dead = envs.VLLM_MOE_SKIP_PADDING

    def take_layers(self, groups: list[list[AttentionGroup]]) -> list[list[AttentionGroup]]:
        """The groups come back with the metadata builders that trees need."""
        self.layers = TargetLayers(self.runner, groups, self.trees, lambda: self.layout)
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

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        self.plan, self.may_share_graph = plan_of(scheduled), not self.media.are_in(scheduled)
        if self.is_latent and self.runner.cudagraph_manager.is_shared:
            self.may_share_graph &= not prefills.is_too_large(scheduled, self.runner.vllm_config)

    def count_tokens(self, num_reqs: int, num_tokens: int, num_drafts: np.ndarray | None) -> int:
        self.layout = lay_out(num_reqs, num_tokens, num_drafts, self.plan.mean_nodes, self.limits)
        if num_drafts is None or not self.layout.mean_nodes:
            return num_tokens
        return num_tokens - int(num_drafts.sum()) + self.layout.num_nodes

    def see_graph(self, is_shared: bool, captured_rows: int | None) -> None:
        self.layout = self.layout._replace(is_on_device=is_shared)
        self.captured_rows = captured_rows

    def see_batch(
        self, batch: InputBatch, slot_mappings: Tensor, settings: Settings | None
    ) -> None:
        layout, requests = self.layout, self.runner.req_states
        assert batch.query_start_loc_np[layout.num_trees] == layout.num_tokens, "trees come first"
        # FlashAttention's plan, the drafter's too, must suit the kernel that was captured.
        batch.max_query_len = self.captured_rows or batch.max_query_len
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
        if self.layout.num_trees:
            own, prefill_len = self.batch, self.runner.req_states.prefill_len.gpu
            rows = (own.input_ids, own.positions, own.query_start_loc, own.tree_idx_mapping)
            place(*rows, prefill_len, self.trees, own.is_padding)
