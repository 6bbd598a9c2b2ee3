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
        self.can_defer = False

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        self.can_defer = self._is_safe_to_defer()
        self.backlog.spread_over(self._layer_group_idx or [0])

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.backlog.graph = None  # it would write to the previous KV cache

    def capture(self) -> None:
        super().capture()
        if self.can_defer and self.query_cudagraph_manager.needs_capture():
            self.backlog.capture(self.model)

    def reset_state(self) -> None:
        super().reset_state()
        self.backlog.rows = 0

    def begin_step(self, step: SchedulerOutput) -> None:
        """If a request joins or leaves, the drafter catches up before a freed block is reused.

        So a late write spares other KV groups, and no two rows of the backlog share a KV slot.
        """
        if step.scheduled_new_reqs or step.num_scheduled_tokens.keys() != self.backlog_requests:
            self.backlog.catch_up(self.model)

    def propose(  # type: ignore[override]  # it names vLLM's arguments
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        states = aux_hidden_states or []
        args = (attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, *args)
        if kwargs.get("dummy_run"):
            return super().propose(input_batch, *args, **kwargs)
        backlog, rows = self.backlog, input_batch.num_tokens
        has_drafts = kwargs.get("num_speculative_tokens") != 0 or input_batch.num_draft_tokens
        defers = not has_drafts and rows <= MOST_ROWS and bool(states) and self.can_defer
        if not (defers and backlog.has_room(rows)):
            backlog.catch_up(self.model)
        if not defers:
            return super().propose(input_batch, *args, **kwargs)

        by_group = [
            slot_mappings[groups[0].layer_names[0]] for groups in self.attn_groups if groups
        ]
        backlog.add(rows, states, input_batch.positions, *by_group)
        self.backlog_requests = set(input_batch.req_ids)
        if input_batch.has_prefill:  # the prefix cache already offers its blocks to others
            backlog.catch_up(self.model)
        return self.draft_tokens[: input_batch.num_reqs]

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # The drafter takes in the target's rows, of which a tree has N + 1.
        rows = min(num_reqs * (self.shape.nodes + 1), self.max_num_tokens)
        # Large batches get small trees, so the graph can be small. Any more rows run before it.
        return min(rows, _FREE_CONTEXT_ROWS + 4 * num_reqs) if self.shape.is_auto else rows

    def _is_safe_to_defer(self) -> bool:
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
        layers = self.vllm_config.compilation_config.static_forward_context
        windows = [layers[name].sliding_window for name in self.draft_attn_layer_names]
        is_short = any(window and window < MOST_ROWS for window in windows)
        is_alone = len(self.kv_cache_config.kv_cache_groups) == 1
        return (is_alone or not is_short) and self.backlog.states.numel() > 0
