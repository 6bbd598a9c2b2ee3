"""DFlash is spared the logits of depths that a large batch's small trees cannot reach.

DFlash computes all K positions in one pass, and works only at its trained K. But each position then
needs a row of logits and a shortlist, which from a dozen requests on cost as much as the pass. So
there they are left out of the drafter's CUDA graph, and computed only for the depths in reach.

Uses vllm.model_executor.models.qwen3_dflash.DFlashQwen3ForCausalLM
Mirrors vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator._generate_draft
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.lm_head import quantized_lm_head_copy
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from ...candidates.choices import Candidates
from ...stage_graphs import StageGraphs, addresses
from .block import BlockTreeSpeculator
from .precision import fuse_context_weights

_FREE_ROWS = 192  # of logits, which take no longer than reading the head's weights does
# Beyond these, FlashAttention's buffers in the graph would cost more KV cache than the graph gains.
_GRAPH_ROWS = 1024


def _is_plain(head: ParallelLMHead) -> bool:
    methods = (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
    return isinstance(head.quant_method, methods) and getattr(head, "bias", None) is None


class DFlashTreeSpeculator(BlockTreeSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        size = (max(1, _GRAPH_ROWS // self.num_query_per_req), self.shape.depth, self.hidden_size)
        # The last pass's hidden states: for a batch that a graph can take, and for a larger one.
        self.outputs = self.overflow = torch.zeros(size, dtype=self.dtype, device=device)
        self.most_in_graph = _FREE_ROWS // self.shape.depth  # requests whose logits are in it
        self.pass_requests = 0  # of the last pass, with its padding

    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        model: Any = super().load_draft_model(*args)
        precision = self.speculative_config.draft_lm_head_quantization
        if precision and _is_plain(model.lm_head):
            model.lm_head = quantized_lm_head_copy(model.lm_head, precision)
        fuse_context_weights(self.vllm_config, model.model)
        return model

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

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> Tensor:
        self.pass_requests = 0
        drafts = super().propose(input_batch, *args, **kwargs)
        if kwargs.get("dummy_run"):  # so that vLLM's profile counts the logits' memory
            self.candidates(input_batch.num_reqs, self.shape.nodes, StageGraphs())
        return drafts

    @torch.inference_mode()
    def candidates(self, num_reqs: int, max_depth: int, graphs: StageGraphs) -> Candidates:
        candidates = super().candidates(num_reqs, max_depth, graphs)
        if not self._leaves_logits(self.pass_requests):
            return candidates
        requests = min(num_reqs, self.pass_requests)
        # The scores learn from one depth more.
        depth = max(1, min(self.shape.depth, max_depth + 1, self.max_num_tokens // requests))
        states = self.outputs if self.pass_requests <= len(self.outputs) else self.overflow
        logits = self.compute_draft_logits(states[:requests, :depth].flatten(0, 1).contiguous(), 0)
        self.overflow = self.outputs
        stage = functools.partial(self._list_choices, logits, requests, depth)
        if self.shape.is_tuned:
            graphs.run(stage, "choices", requests, depth, addresses(logits))
        else:  # this ranking copies the logits, which a graph would hold on to
            stage()
        return candidates._replace(depth=depth)

    def _list_choices(self, logits: Tensor, requests: int, depth: int) -> None:
        idx_mapping, positions = (
            each.view(self.max_num_reqs, -1)[:requests, :depth].flatten().contiguous()
            for each in (self.sample_idx_mapping, self.sample_pos)
        )
        ranked = self.rank(logits, idx_mapping, positions - 1)
        for kept, new in zip(self.choices, ranked, strict=True):
            kept[:requests, :depth] = new.unflatten(0, (requests, depth))
