"""Lets DFlash take in many steps' tokens at once, while it has nothing to draft.

Taking in one step's tokens reads as many weights as taking in hundreds.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

_MOST_STEPS, _MOST_ROWS = 32, 512


class _Step(NamedTuple):
    states: Tensor  # [rows, the target's hidden states side by side]
    positions: Tensor  # [rows]
    kv_slots: Tensor  # [rows]


class BackloggedDFlash(DFlashSpeculator):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.backlog: list[_Step] = []
        self.backlog_requests: set[str] = set()
        self.is_deferring = False

    def reset_state(self) -> None:
        super().reset_state()
        self.backlog.clear()

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dummy_run"):
            return super().propose(input_batch, *args, **kwargs)
        _, _, _, states, *_ = args
        rows, requests = input_batch.num_tokens, set(input_batch.req_ids)
        defers = (
            kwargs.get("num_speculative_tokens") == 0
            and bool(states)
            and not (input_batch.has_prefill or input_batch.num_draft_tokens)
            # A late write can reach a block that was freed. With one group, the drafter has its
            # own part of each block, and the target's KV is safe.
            and len(self.kv_cache_config.kv_cache_groups) == 1
        )
        # Among the same requests, no two rows of a backlog can have one KV slot.
        if not (defers and requests == self.backlog_requests and self._has_room(rows)):
            self._catch_up()
        self.is_deferring = defers
        drafts = super().propose(input_batch, *args, **kwargs)
        self.is_deferring = False
        if defers:
            places = (self.context_positions, self._context_slot_mappings[0])
            joined = torch.cat([each[:rows] for each in states], -1)
            self.backlog.append(_Step(joined, *(each[:rows].clone() for each in places)))
            self.backlog_requests = requests
        return drafts

    def _has_room(self, rows: int) -> bool:
        steps = len(self.backlog) + 1
        return steps <= _MOST_STEPS and steps * rows <= min(_MOST_ROWS, self.max_num_tokens)

    def _catch_up(self) -> None:
        if not self.backlog:
            return
        states, positions, kv_slots = map(torch.cat, zip(*self.backlog, strict=True))
        self.backlog.clear()
        rows = len(states)
        self.context_positions[:rows], self._context_slot_mappings[0][:rows] = positions, kv_slots
        self._store_hidden_states(rows, states, [states])
        self._precompute_context_kv(0, rows)

    def _store_hidden_states(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_deferring:
            super()._store_hidden_states(*args, **kwargs)

    def _precompute_context_kv(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_deferring:
            super()._precompute_context_kv(*args, **kwargs)
