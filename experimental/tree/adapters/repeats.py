"""A step that has the last one's requests and rows gets its inputs from one small CUDA graph.

vLLM makes every batch anew, with a dozen launches and copies. At a low load most steps repeat, and
the CPU is often their limit. The time that this saves pays for what graft adds to a step.

Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner.prepare_inputs
Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner.prepare_attn
Mirrors vllm.v1.worker.gpu.block_table.BlockTables.gather_block_tables
"""

import copy

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import (
    InputBatch,
    combine_sampled_and_draft_tokens,
    prepare_pos_seq_lens,
)
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from ..stage_graphs import StageGraphs, addresses

Slots = tuple[tuple[Tensor, ...], Tensor]  # the block tables, and the KV slots


class Repeats:
    def __init__(self, runner: GPUModelRunner, graphs: StageGraphs) -> None:
        self.runner, self.graphs = runner, graphs
        self.is_on = not (runner.use_pp or runner.pcp_manager or runner.fast_prefill)
        # The graphs read these copies of the last batch's.
        self.idx_mapping = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)
        self.query_start_loc = torch.zeros_like(runner.input_buffers.query_start_loc)
        self.no_prefills = torch.zeros_like(self.idx_mapping, dtype=torch.int32)
        self.shape: tuple[object, ...] | None = None  # of the last batch, if another may repeat it
        self.last: InputBatch | None = None  # the caller keeps it up to date
        self.slots: Slots | None = None  # of the last batch, if it was a repeat

    def batch(
        self, state: BatchReqState, graph: BatchExecutionDescriptor, shares_rows: bool
    ) -> InputBatch | None:
        """None leaves the batch to vLLM."""
        last_shape, was_repeat, self.shape, self.slots = self.shape, self.slots, None, None
        if shares_rows or state.has_prefill or not self.is_on:
            return None
        arrays = (state.idx_mapping_np, state.num_scheduled_tokens)
        self.shape = (state.req_ids, *(each.tobytes() for each in arrays), graph)
        last, tables = self.last, self.runner.block_tables
        # A dummy run changes how many rows of the block tables vLLM clears.
        if self.shape != last_shape or not last or tables._num_dirty_rows != last.num_reqs:
            return None
        if not was_repeat:
            self._keep(last)
        sizes = (last.num_reqs, last.num_reqs_after_padding, last.num_tokens, len(last.input_ids))
        moving = addresses(tables.num_blocks.gpu)
        self.slots = self.graphs.run(lambda: self._fill(last), "inputs", sizes, moving)
        return self._advanced(last, state)

    def _keep(self, batch: InputBatch) -> None:
        """With no prefill every row has logits, so a request's logits start where its rows do."""
        self.idx_mapping[: batch.num_reqs] = batch.idx_mapping
        self.query_start_loc.fill_(batch.num_tokens)[: batch.num_reqs + 1] = batch.cu_num_logits

    def _fill(self, batch: InputBatch) -> Slots:
        """The results are views of vLLM's buffers, so they outlast the other stages."""
        runner, tokens, padded = self.runner, batch.num_tokens, batch.num_tokens_after_padding
        buffers, requests, tables = runner.input_buffers, runner.req_states, runner.block_tables
        idx_mapping, starts = self.idx_mapping[: batch.num_reqs], buffers.query_start_loc
        computed = requests.num_computed_tokens.gpu
        starts.copy_(self.query_start_loc)
        if envs.VLLM_MOE_SKIP_PADDING:
            buffers.is_padding[:tokens].fill_(False)
            buffers.is_padding[tokens:padded].fill_(True)
        prepare_pos_seq_lens(idx_mapping, starts, computed, buffers.positions, buffers.seq_lens)
        combine_sampled_and_draft_tokens(
            *(buffers.input_ids, idx_mapping, requests.last_sampled_tokens, starts),
            *(buffers.seq_lens, self.no_prefills, requests.draft_tokens, starts, tokens),
        )
        return (
            tables.gather_block_tables(
                idx_mapping, batch.num_reqs_after_padding, num_computed_tokens=computed
            ),
            tables.compute_slot_mappings(idx_mapping, starts, buffers.positions, padded),
        )

    def _advanced(self, last: InputBatch, state: BatchReqState) -> InputBatch:
        """Of what the host knows, only the lengths have changed."""
        batch, lengths = copy.copy(last), np.zeros(last.num_reqs_after_padding, np.int32)
        computed = self.runner.req_states.num_computed_tokens_np[state.idx_mapping_np]
        lengths[: last.num_reqs] = computed + state.num_scheduled_tokens
        batch.num_computed_tokens_np = computed
        batch.seq_lens_cpu_upper_bound = torch.from_numpy(lengths)
        return batch
