"""A block drafter, such as DFlash, drafts all K positions in one pass.

Uses vllm.model_executor.layers.attention.Attention
Uses vllm.model_executor.models.qwen3_dflash.DFlashQwen3ForCausalLM
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from graft.engine.graph_limits import ranks_step_together

from ...stage_graphs import StageGraphs
from ..scheduler import plan_of
from .backlog import MOST_ROWS, Backlog
from .speculator import TreeSpeculator

_FREE_CONTEXT_ROWS = 256  # up to this many rows cost DFlash little more than one row


class BlockTreeSpeculator(TreeSpeculator, DFlashSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        layers = get_eagle3_aux_layers_from_config(self.vllm_config.speculative_config) or ()
        width = len(layers) * vllm_config.model_config.get_hidden_size()
        self.backlog = Backlog(width, self.dtype, device)
        self.backlog_requests: set[str] = set()
        self.can_defer = self.has_windows = self.is_unread = False

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context
        windows = [layers[name].sliding_window for name in self.draft_attn_layer_names]
        self.can_defer, self.has_windows = self._is_safe_to_defer(windows), all(windows)
        self.backlog.spread_over(self._layer_group_idx or [0])

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.backlog.graphs = {}  # they would write to the previous KV cache

    def capture(self) -> None:
        super().capture()
        if self.can_defer and self.query_cudagraph_manager.needs_capture():
            self.backlog.capture(self.model)

    def reset_state(self) -> None:
        super().reset_state()
        self.backlog.clear()

    def begin_step(self, step: SchedulerOutput) -> None:
        """If a request joins or leaves, the drafter catches up before a freed block is reused.

        So a late write spares other KV groups, and no two rows of the backlog share a KV slot.
        """
        self.is_unread = self.has_windows and plan_of(step).is_unread
        if step.scheduled_new_reqs or step.num_scheduled_tokens.keys() != self.backlog_requests:
            self.backlog.catch_up(self.model)

    def put_off(
        self,
        batch: InputBatch,
        slot_mappings: dict[str, Tensor],
        states: list[Tensor],
        graphs: StageGraphs,
    ) -> bool:
        if self.is_unread:
            return True
        backlog, rows = self.backlog, batch.num_tokens
        if not (self.can_defer and states and rows <= MOST_ROWS):
            return False
        if not backlog.has_room(rows):
            backlog.catch_up(self.model)
        slots = [slot_mappings[groups[0].layer_names[0]] for groups in self.attn_groups if groups]
        backlog.add(rows, states, [batch.positions, *slots], graphs)
        self.backlog_requests = set(batch.req_ids)
        if batch.has_prefill:  # the prefix cache already offers its blocks to others
            backlog.catch_up(self.model)
        return True

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if not kwargs.get("dummy_run"):
            self.backlog.catch_up(self.model)
        return super().propose(input_batch, *args, **kwargs)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # The drafter takes in the target's rows, of which a tree has N + 1.
        rows = min(num_reqs * (self.shape.nodes + 1), self.max_num_tokens)
        # Large batches get small trees, so the graph can be small. Any more rows run before it.
        return min(rows, _FREE_CONTEXT_ROWS + 4 * num_reqs) if self.shape.is_auto else rows

    def _is_safe_to_defer(self, windows: list[int | None]) -> bool:
        """A late write must land where it would have, and in no other layer's cache.

        KV offloading would copy a block out before the write, or load one in that it then spoils.
        The target's KV slots do not hold for a cache that has a stride of its own. And a short
        window frees blocks while their request runs on, which another KV group could then get.
        """
        groups = [group for each in self.attn_groups for group in each]
        if ranks_step_together(self.vllm_config):  # and so must all call the drafter
            return False
        if self.vllm_config.kv_transfer_config or any(each.kernel_block_stride for each in groups):
            return False
        is_short = any(window and window < MOST_ROWS for window in windows)
        is_alone = len(self.kv_cache_config.kv_cache_groups) == 1
        return (is_alone or not is_short) and self.backlog.states.numel() > 0
