"""In steps with no drafts, `Backlog` puts off the updates of a block drafter's KV cache.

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
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from ...stage_graphs import StageGraphs, addresses

# The steps are limited because, with a sliding window, a request reuses its own KV blocks.
_MOST_STEPS, MOST_ROWS = 64, 512
_GRAPH_ROWS = (MOST_ROWS, 256, 128)  # a busy server catches up in most steps, with one step's rows


class Backlog:
    """The backlog holds the target's hidden states that the drafter has yet to process."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.states = torch.zeros(MOST_ROWS, width, dtype=dtype, device=device)
        # Each row's position, and its slot in each of the drafter's KV groups.
        self.places = torch.zeros(MOST_ROWS, 2, dtype=torch.int64, device=device)
        self.layer_groups: list[int] | None = None  # by layer, if there are several
        self.rows = 0
        self.free = torch.arange(MOST_ROWS, device=device)  # the numbers from `rows` on
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by rows

    def spread_over(self, layer_groups: list[int]) -> None:
        self.layer_groups = layer_groups if max(layer_groups) else None
        self.places = self.places.new_zeros(MOST_ROWS, 2 + max(layer_groups))

    def has_room(self, rows: int) -> bool:
        return self.rows + rows <= min(MOST_ROWS, _MOST_STEPS * rows)

    def add(
        self,
        rows: int,
        states: list[Tensor],
        places: list[Tensor],  # the positions, and the KV slots in each group
        graphs: StageGraphs,
    ) -> None:
        def add() -> None:
            new = self.free[:rows]
            self.states.index_copy_(0, new, torch.cat([each[:rows] for each in states], 1))
            self.places.index_copy_(0, new, torch.stack([each[:rows] for each in places], 1))
            self.free.add_(rows)

        graphs.run(add, "backlog", rows, addresses(*states, *places))
        self.rows += rows

    def clear(self) -> None:
        self.rows = 0
        torch.arange(MOST_ROWS, out=self.free)

    def catch_up(self, drafter: Any) -> None:
        if not (rows := self.rows):
            return
        self.clear()
        if self.graphs:
            self.places[rows:, 1:].fill_(PAD_SLOT_ID)
            self.graphs[min(each for each in self.graphs if each >= rows)].replay()
        else:
            self._take_in(drafter, rows)

    def capture(self, drafter: Any) -> None:
        """`catch_up` gets CUDA graphs, since its launches take longer than its kernels."""
        self.places[:, 1:].fill_(PAD_SLOT_ID)
        pool = torch.cuda.graph_pool_handle()
        for rows in _GRAPH_ROWS:
            self._take_in(drafter, rows)
            self.graphs[rows] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[rows], pool):
                self._take_in(drafter, rows)

    @torch.inference_mode()
    def _take_in(self, drafter: Any, rows: int) -> None:
        states = drafter.combine_hidden_states(self.states[:rows])
        positions, *by_group = self.places[:rows].T.contiguous()
        by_layer = (
            [by_group[group] for group in self.layer_groups] if self.layer_groups else by_group[0]
        )
        drafter.precompute_and_store_context_kv(states, positions, by_layer)
