"""Makes DFlash cheap in steps with no drafts, by putting off the updates of its KV cache.

The drafter must process every new token, even while it drafts nothing. One step's tokens cost as
many weight reads as hundreds do, so they are collected and processed together.

Uses vllm.model_executor.models.qwen3_dflash.DFlashQwen3ForCausalLM
Uses vllm.model_executor.layers.attention.Attention
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._store_hidden_states
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._precompute_context_kv
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator._prepare_dflash_inputs_kernel
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

# The steps are limited because, with a sliding window, a request reuses its own KV blocks.
_MOST_STEPS, _MOST_ROWS = 64, 512


class Backlog:
    """The target's hidden states for the tokens that the drafter has yet to process."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.states = torch.zeros(_MOST_ROWS, width, dtype=dtype, device=device)
        # Each row's position, and its slot in each of the drafter's KV groups.
        self.places = torch.zeros(_MOST_ROWS, 2, dtype=torch.int64, device=device)
        self.layer_groups: list[int] | None = None  # by layer, if there are several
        self.rows = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def spread_over(self, layer_groups: list[int]) -> None:
        self.layer_groups = layer_groups if max(layer_groups) else None
        self.places = self.places.new_zeros(_MOST_ROWS, 2 + max(layer_groups))

    def has_room(self, rows: int) -> bool:
        return self.rows + rows <= min(_MOST_ROWS, _MOST_STEPS * rows)

    def add(
        self, rows: int, states: list[Tensor], positions: Tensor, kv_slots: Tensor, *others: Tensor
    ) -> None:
        """`others` are the KV slots in further groups."""
        new = slice(self.rows, self.rows + rows)
        torch.cat([each[:rows] for each in states], 1, out=self.states[new])
        places = [each[:rows] for each in (positions, kv_slots, *others)]
        torch.stack(places, 1, out=self.places[new])
        self.rows += rows

    def catch_up(self, drafter: Any) -> None:
        rows, self.rows = self.rows, 0
        if rows and self.graph:
            self.places[rows:, 1:].fill_(PAD_SLOT_ID)
            self.graph.replay()
        elif rows:
            self._take_in(drafter, rows)

    def capture(self, drafter: Any) -> None:
        """Capture `catch_up` in a CUDA graph, since its launches take longer than its kernels."""
        self.places[:, 1:].fill_(PAD_SLOT_ID)
        self._take_in(drafter, _MOST_ROWS)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._take_in(drafter, _MOST_ROWS)

    @torch.inference_mode()
    def _take_in(self, drafter: Any, rows: int) -> None:
        states = drafter.combine_hidden_states(self.states[:rows])
        positions, *slots = self.places[:rows].T.contiguous()
        by_layer = [slots[group] for group in self.layer_groups] if self.layer_groups else slots[0]
        drafter.precompute_and_store_context_kv(states, positions, by_layer)


class BackloggedDFlash(DFlashSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        layers = get_eagle3_aux_layers_from_config(vllm_config.speculative_config) or ()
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

    def catch_up_before(self, step: SchedulerOutput) -> None:
        """Catch up if a request joins or leaves, before any freed block gets a new owner.

        So a late write spares other KV groups, and no two rows of the backlog share a KV slot.
        """
        if step.scheduled_new_reqs or step.num_scheduled_tokens.keys() != self.backlog_requests:
            self.backlog.catch_up(self.model)

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dummy_run"):
            return super().propose(input_batch, *args, **kwargs)
        _, kv_slots, _, states, *_ = args
        backlog, rows = self.backlog, input_batch.num_tokens
        has_drafts = kwargs.get("num_speculative_tokens") != 0 or input_batch.num_draft_tokens
        defers = not has_drafts and rows <= _MOST_ROWS and bool(states) and self.can_defer
        if not (defers and backlog.has_room(rows)):
            backlog.catch_up(self.model)
        if not defers:
            return super().propose(input_batch, *args, **kwargs)

        slots = [kv_slots[groups[0].layer_names[0]] for groups in self.attn_groups if groups]
        backlog.add(rows, states, input_batch.positions, *slots)
        self.backlog_requests = set(input_batch.req_ids)
        if input_batch.has_prefill:  # the prefix cache already offers its blocks to others
            backlog.catch_up(self.model)
        return self.draft_tokens[: input_batch.num_reqs]

    def _is_safe_to_defer(self) -> bool:
        """Whether a late write lands where it would have, and in no other layer's cache.

        KV offloading would copy a block out before the write, or load one in that it then spoils.
        The target's KV slots do not hold for a cache that has a stride of its own. And a short
        window frees blocks while their request runs on, which another KV group could then get.
        """
        groups = [group for each in self.attn_groups for group in each]
        if self.vllm_config.kv_transfer_config or any(each.kernel_block_stride for each in groups):
            return False
        layers = self.vllm_config.compilation_config.static_forward_context
        windows = [layers[name].sliding_window for name in self.draft_attn_layer_names]
        is_short = any(window and window < _MOST_ROWS for window in windows)
        is_alone = len(self.kv_cache_config.kv_cache_groups) == 1
        return (is_alone or not is_short) and self.backlog.states.numel() > 0
