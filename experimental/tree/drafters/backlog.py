"""Makes DFlash cheap in steps with no drafts, by putting off the updates of its KV cache.

The drafter must process every new token, even while it drafts nothing. One step's tokens cost as
many weight reads as hundreds do, so they are collected and processed together.

Uses vllm.model_executor.models.qwen3_dflash.DFlashQwen3ForCausalLM
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._store_hidden_states
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._precompute_context_kv
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator._prepare_dflash_inputs_kernel
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

# The steps are limited because, with a sliding window, a request reuses its own KV blocks.
_MOST_STEPS, _MOST_ROWS = 64, 512


class Backlog:
    """The target's hidden states for the tokens that the drafter has yet to process."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.states = torch.zeros(_MOST_ROWS, width, dtype=dtype, device=device)
        # Each row's position and KV slot.
        self.places = torch.zeros(_MOST_ROWS, 2, dtype=torch.int64, device=device)
        self.rows = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def has_room(self, rows: int) -> bool:
        return self.rows + rows <= min(_MOST_ROWS, _MOST_STEPS * rows)

    def add(self, rows: int, states: list[Tensor], positions: Tensor, kv_slots: Tensor) -> None:
        new = slice(self.rows, self.rows + rows)
        torch.cat([each[:rows] for each in states], 1, out=self.states[new])
        torch.stack([positions[:rows], kv_slots[:rows]], 1, out=self.places[new])
        self.rows += rows

    def catch_up(self, drafter: Any) -> None:
        rows, self.rows = self.rows, 0
        if rows and self.graph:
            self.places[rows:, 1].fill_(PAD_SLOT_ID)
            self.graph.replay()
        elif rows:
            self._take_in(drafter, rows)

    def capture(self, drafter: Any) -> None:
        """Capture `catch_up` in a CUDA graph, since its launches take longer than its kernels."""
        self.places[:, 1].fill_(PAD_SLOT_ID)
        self._take_in(drafter, _MOST_ROWS)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._take_in(drafter, _MOST_ROWS)

    @torch.inference_mode()
    def _take_in(self, drafter: Any, rows: int) -> None:
        states = drafter.combine_hidden_states(self.states[:rows])
        drafter.precompute_and_store_context_kv(states, *self.places[:rows].T.contiguous())


class BackloggedDFlash(DFlashSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        layers = get_eagle3_aux_layers_from_config(vllm_config.speculative_config) or ()
        width = len(layers) * vllm_config.model_config.get_hidden_size()
        self.backlog = Backlog(width, self.dtype, device)
        self.backlog_requests: set[str] = set()

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.backlog.graph = None  # it would write to the previous KV cache

    def capture(self) -> None:
        super().capture()
        if self._can_defer() and self.query_cudagraph_manager.needs_capture():
            self.backlog.capture(self.model)

    def reset_state(self) -> None:
        super().reset_state()
        self.backlog.rows = 0

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dummy_run"):
            return super().propose(input_batch, *args, **kwargs)
        _, kv_slots, _, states, *_ = args
        backlog, rows, requests = self.backlog, input_batch.num_tokens, set(input_batch.req_ids)
        has_drafts = kwargs.get("num_speculative_tokens") != 0 or input_batch.num_draft_tokens
        defers = not has_drafts and rows <= _MOST_ROWS and bool(states) and self._can_defer()
        # While the batch holds the same requests, no two rows of the backlog share a KV slot.
        goes_on = requests == self.backlog_requests and not input_batch.has_prefill
        if not (defers and goes_on and backlog.has_room(rows)):
            backlog.catch_up(self.model)
        if not defers:
            return super().propose(input_batch, *args, **kwargs)

        layer = self.attn_groups[0][0].layer_names[0]
        backlog.add(rows, states, input_batch.positions, kv_slots[layer])
        self.backlog_requests = requests
        if input_batch.has_prefill:  # the prefix cache already offers its blocks to others
            backlog.catch_up(self.model)
        return self.draft_tokens[: input_batch.num_reqs]

    def _can_defer(self) -> bool:
        """Whether a late KV write is safe, given that its block may have been freed by then.

        With one KV group, the drafter has its own part of each block, so it cannot overwrite the
        target's KV. It also uses the target's KV slots, unless its cache has a stride of its own.
        KV offloading would copy a block out before the write, or load one in that it then spoils.
        """
        if self.vllm_config.kv_transfer_config is not None:
            return False
        groups = self.kv_cache_config.kv_cache_groups
        has_slots = len(groups) == 1 and not self.attn_groups[0][0].kernel_block_stride
        return has_slots and self.backlog.states.numel() > 0
