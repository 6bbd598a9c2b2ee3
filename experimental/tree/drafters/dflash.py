"""Spares DFlash the logits of depths that a large batch's small trees cannot reach.

DFlash computes all K positions in one pass, and works only at its trained K. But each position then
needs a row of logits and a shortlist, which from a dozen requests on cost as much as the pass. So
there they are left out of the drafter's CUDA graph, and computed only for the depths in reach.

Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._generate_draft
"""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager
from vllm.v1.worker.gpu.states import RequestState

from .speculator import DFlashTreeSpeculator

_FREE_ROWS = 192  # of logits, which take no longer than reading the head's weights does
# Beyond these, FlashAttention's buffers in the graph would cost more KV cache than the graph gains.
_GRAPH_ROWS = 1024


class ShallowDFlashSpeculator(DFlashTreeSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState | None = None
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        size = (max(1, _GRAPH_ROWS // self.num_query_per_req), self.shape.depth, self.hidden_size)
        # The last pass's hidden states: for a batch that a graph can take, and for a larger one.
        self.outputs = self.overflow = torch.zeros(size, dtype=self.dtype, device=device)
        self.most_in_graph = _FREE_ROWS // self.shape.depth  # requests whose logits are in it
        self.pass_requests = 0  # of the last pass, with its padding

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        mode, rows = self.query_cudagraph_manager.cudagraph_mode, self.num_query_per_req
        self.query_cudagraph_manager: DFlashCudaGraphManager = DFlashCudaGraphManager(
            self.vllm_config, self.device, mode, {rows: len(self.outputs)}
        )

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        most = max(1, _GRAPH_ROWS // self.num_query_per_req)
        return super()._num_graph_context_tokens(min(num_reqs, most))

    def _leaves_logits(self, requests: int) -> bool:
        # Truncation's estimator learns from every depth.
        return requests > self.most_in_graph and self.acceptance_estimator is None

    def _prepare_graph_replay(self, input_batch: InputBatch, requests: int, *args: Any) -> None:
        self.pass_requests = requests
        super()._prepare_graph_replay(input_batch, requests, *args)

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        self.pass_requests = num_reqs
        if not self._leaves_logits(num_reqs):
            super()._generate_draft(num_reqs, *args, **kwargs)
            return
        rows = self.sample_indices.view(self.max_num_reqs, -1)[:num_reqs]
        states = self._run_model(*args, **kwargs)[rows]
        if num_reqs <= len(self.outputs):
            self.outputs[:num_reqs] = states
        else:
            self.overflow = states

    @torch.inference_mode()
    def draft(self, batch: InputBatch, *args: Any, nodes: int, **kwargs: Any) -> None:
        self.pass_requests, self.drafted_depth = 0, None
        super().draft(batch, *args, nodes=nodes, **kwargs)
        if self._leaves_logits(self.pass_requests):
            requests = min(batch.num_reqs, self.pass_requests)
            # One depth more than the nodes, from which the scores learn.
            rows = min((self.mean_nodes or nodes) + 1, self.max_num_tokens // requests)
            self.drafted_depth = max(1, min(self.shape.depth, rows))
            self._list_choices(requests, self.drafted_depth)
            self.overflow = self.outputs

    def _list_choices(self, requests: int, depth: int) -> None:
        states, slots, positions = (
            each[:requests, :depth].flatten(0, 1).contiguous()
            for each in (
                self.outputs if self.pass_requests <= len(self.outputs) else self.overflow,
                self.sample_idx_mapping.view(self.max_num_reqs, -1),
                self.sample_pos.view(self.max_num_reqs, -1),
            )
        )
        ranked = self.rank(self.compute_draft_logits(states, 0), slots, positions - 1)
        for kept, new in zip(self.choices, ranked, strict=True):
            kept[:requests, :depth] = new.unflatten(0, (requests, depth))
