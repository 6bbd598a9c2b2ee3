"""`TreeSampler` takes the place of vLLM's rejection sampler, and finds the accepted path of a tree.

Mirrors vllm.v1.worker.gpu.sample.sampler.Sampler.sample
Mirrors vllm.v1.worker.gpu.sample.sampler.Sampler.apply_sampling_params
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from vllm.config import VllmConfig
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler, get_max_chunk_logits

from ..noise import Noise
from ..verify.compact import compact_rows
from .config import shape_of
from .processors import with_tree_processors

if TYPE_CHECKING:
    from .runner import TreeRunner

# Processing a step's logits at once takes over 1 GiB, which vLLM keeps out of the KV cache.
_SMALL_GPU_ROWS = 256


def max_chunk_rows(config: VllmConfig) -> int:
    """At most this many rows of logits are processed at once."""
    rows: int = get_max_chunk_logits(config.model_config.get_vocab_size())
    return min(rows, _SMALL_GPU_ROWS) if shape_of(config.speculative_config).is_small_gpu else rows


class TreeSampler(RejectionSampler):
    def __init__(self, sampler: Sampler, config: VllmConfig, runner: TreeRunner) -> None:
        self.runner, self.trees = runner, runner.trees
        super().__init__(sampler, config.speculative_config, self.trees.parents.device)
        self.most_rows = max_chunk_rows(config)
        self.process = with_tree_processors(sampler, self.trees).apply_sampling_params

    def _get_logprobs_tensors(
        self,
        sampled: Tensor,
        num_sampled: Tensor,
        logits: Tensor,
        cu_num_logits: Tensor,
        *args: Any,
    ) -> LogprobsTensors | None:
        """Where trees share their rows, only the device knows where each request's begin."""
        tensors = super()._get_logprobs_tensors(sampled, num_sampled, logits, cu_num_logits, *args)
        if tensors is None or not self.runner.layout.mean_nodes:
            return tensors
        return tensors._replace(
            cu_num_generated_tokens=None, cu_num_generated_tokens_tensor=cu_num_logits.clone()
        )

    def _verify_in_chunks(
        self,
        logits: Tensor,
        input_batch: InputBatch,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        max_chunk_logits: int,
        logprobs_dims: tuple[int, int] | None,
    ) -> tuple[Any, ...]:
        rows = min(max_chunk_logits, self.most_rows)
        step = (logits, input_batch, draft_logits, draft_sampled, pos)
        return super()._verify_in_chunks(*step, rows, logprobs_dims)

    def _verify(
        self,
        logits: Tensor,  # [rows, vocabulary]
        draft_logits: None,
        draft_sampled: Tensor,  # [rows]
        pos: Tensor,  # [rows]: context + depth, as without speculation
        cu_num_logits: Tensor,  # [requests + 1]
        idx_mapping: Tensor,  # [requests]
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,  # [rows]
        expanded_local_pos: Tensor,  # [rows]
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sampler = self.sampler
        processed = self.process(
            logits,
            expanded_idx_mapping=expanded_idx_mapping,
            idx_mapping=idx_mapping,
            idx_mapping_np=idx_mapping_np,
            pos=pos,
            input_ids=draft_sampled,
            expanded_local_pos=expanded_local_pos,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )
        states = sampler.sampling_states
        noise = Noise(
            gumbel_noised_argmax, states.temperature.gpu, states.seeds.gpu, sampler.use_fp64_gumbel
        )
        sampled, num_sampled = self.runner.step.verify(
            logits, processed, pos, cu_num_logits, idx_mapping, noise
        )

        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np):
            # One launch each, so that warm-up meets every form of the kernel.
            for rows in (logits,) if processed is logits else (logits, processed):
                compact_rows([rows], cu_num_logits, idx_mapping, num_sampled, self.trees)
        if self.runner.runner.use_pp:  # whose other stages expect room for every draft
            sampled = F.pad(sampled, (0, self.trees.size - sampled.shape[1]), value=-1)
        return processed, sampled, num_sampled
