"""vLLM's autoregressive drafters get W rows a request in every pass after the first.

Mirrors vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator._decode
Mirrors vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator._prepare_decode_inputs
Mirrors vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator.StandaloneARSpeculator._decode
Uses vllm.model_executor.layers.attention.MLAAttention
Uses vllm.models.deepseek_v32.nvidia.mtp.DeepseekV32MultiTokenPredictor
"""

from math import inf
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer

from graft.engine.state import LayerState
from graft.errors import GraftError
from graft.experimental.tree.interface.config import ranks_step_together
from graft.experimental.tree.interface.kernels import Choices, Trees, list_of
from graft.experimental.tree.interface.speculators import (
    ChainTreeSpeculator,
    EagleTreeSpeculator,
    Gemma4TreeSpeculator,
    MTPTreeSpeculator,
    StandaloneTreeSpeculator,
    check_layer,
)
from graft.experiments import StepHooks
from graft.settings import Settings

from .attention import BranchAttention, Pass
from .config import is_required, logger
from .fork import fork
from .sparse import SparseBranches

_FREE_ROWS = 64  # up to this many rows cost a drafter's pass little more than one row


class BranchSpeculator(ChainTreeSpeculator):
    """W branches are drafted at once. The defaults suit drafters that read the target's states."""

    most_branching: float  # requests in a batch; more draft only the chain
    sparse: SparseBranches | None = None
    follows: Tensor

    def allocate_choices(self) -> tuple[Choices, Tensor]:
        depth, width, requests = self.shape.depth, self.shape.width, self.max_num_reqs
        if width > self.vocab_size or requests * width > self.max_num_tokens:
            raise GraftError(
                f"{width} branches need as many tokens in the vocabulary, and as many rows for "
                "each of --max-num-seqs in --max-num-batched-tokens. Lower --width."
            )
        lists = [[list_of(step, w, depth, width) for w in range(width)] for step in range(depth)]
        self.lists = torch.tensor(lists, device=self.device)
        self.sources = torch.zeros(requests * width, dtype=torch.int64, device=self.device)
        self.path_scores = torch.zeros(requests, width, device=self.device)
        self.query_start_loc = width * torch.arange(requests + 1, device=self.device).int()

        # The rows in the drafter's KV cache, as a tree under the last token of its first pass.
        drafted = Trees.allocate(requests, (depth - 1) * width, depth, self.device)
        drafted.idx_mapping.copy_(torch.arange(requests))
        drafted.depths.copy_((torch.arange(drafted.size) + width - 1) // width)
        drafted.ancestors[:, 0, 0] = 1
        self.attention = BranchAttention(drafted, width)

        size = (requests, 1 + (depth - 1) * width, min(self.shape.choices, self.vocab_size))
        self.chain_follows = self.lists.new_full(size[1:], -1).int()
        self.chain_follows[: depth - 1, 0] = self.lists[1:, 0]
        return Choices.allocate(size, self.device), self.chain_follows.repeat(requests, 1, 1)

    def attach_layers(self) -> None:
        layers = self.vllm_config.compilation_config.static_forward_context
        for name in self.draft_attn_layer_names:
            check_layer(name, layers[name])
        if any(getattr(layers[name], "use_sparse", False) for name in self.draft_attn_layer_names):
            groups = [group for each in self.attn_groups for group in each]
            self.sparse = SparseBranches(groups, self.attention)
        for name in self.draft_attn_layer_names:
            if self.sparse:
                LayerState.of(layers[name]).select = self.sparse.select
            else:
                self.attention.add_layer(layers[name], self.dtype)
                LayerState.of(layers[name]).attend = self.attention

    def attach(self, settings: Settings) -> StepHooks:
        try:
            self.attach_layers()
        except GraftError as error:
            if is_required(settings):
                raise
            logger.warning("graft: the drafter continues only its chain. %s", error)
            self.supports_decode_metadata_update, self.most_branching = self.can_fuse_chain, 0
            self.follows[:] = self.chain_follows
        return StepHooks()

    def _configure_decode_metadata_update(self) -> None:
        super()._configure_decode_metadata_update()
        self.can_fuse_chain: bool = self.supports_decode_metadata_update
        self.most_branching = inf
        is_free = self.shape.is_auto and not ranks_step_together(self.engine_config)
        if self.can_fuse_chain and is_free and self.shape.builder == "best-first":
            self.most_branching = _FREE_ROWS // self.shape.width  # larger batches get small trees
        # Of the stock metadata, only the block table is read. So all passes fit in one graph.
        self.supports_decode_metadata_update = self.shape.depth > 1

    def _fused_multi_step_decode(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        if num_reqs <= self.most_branching:
            self._draft_branches(num_reqs, *args, **kwargs)
        else:
            self.follows[:num_reqs] = self.chain_follows
            super()._fused_multi_step_decode(num_reqs, *args, **kwargs)

    def _draft_branches(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, Tensor] | None,
        num_tokens_across_dp: Tensor | None,
        cudagraph_runtime_mode: Any,
        num_speculative_steps: int,
    ) -> None:
        """All passes after the first run here, from the inputs that vLLM made for a chain."""
        width, drafted, writes = (
            self.shape.width,
            self.attention.drafted,
            self.advance_draft_positions,
        )
        inputs, rows, passes = self.input_buffers, num_reqs * width, self.shape.depth - 1
        lengths, positions = inputs.seq_lens[:num_reqs], inputs.positions[:num_reqs]
        # Just before max_model_len the branches have no KV slots, so their drafts are arbitrary.
        fits = lengths + writes * passes * width <= self.max_model_len_gpu
        fits &= lengths > 0  # a graph's padding rows hold stale positions
        idx_mapping = torch.where(fits, self.idx_mapping[:num_reqs], -1)
        steps = torch.arange(passes, device=self.device)[:, None]
        draws = (self.first_draws()[:num_reqs] + steps).repeat_interleave(width, 1)
        positions = ((positions + writes * steps) * fits).repeat_interleave(width, 1)
        lengths = ((lengths + writes * ((steps + 1) * width - 1)) * fits).int()
        lanes = torch.arange(-width, 0, device=self.device)
        kv_positions = (lengths[:, :, None] + lanes).clamp(0).flatten(1)
        expanded_idx_mapping, query_start_loc = (
            idx_mapping.repeat_interleave(width),
            self.query_start_loc[: num_reqs + 1],
        )
        across_dp = None if num_tokens_across_dp is None else num_tokens_across_dp * width
        state = (self.sources, self.path_scores, self.follows, drafted, self.choices, self.lists)

        hidden = self.first_hidden_states()
        for step in range(passes):
            fork(inputs.input_ids[:rows], *state, step + 1, self.shape.builder == "best-first")
            inputs.positions[:rows] = positions[step]
            if attn_metadata is not None and writes:
                mappings = self.block_tables.compute_slot_mappings(
                    idx_mapping, query_start_loc, kv_positions[step], num_tokens_padded * width
                )
                slot_mappings = build_slot_mappings_by_layer(mappings, self.kv_cache_config)
            self.attention.current = Pass(
                query_start_loc, lengths[step], writes * (1 + step * width)
            )
            self._prepare_eplb_forward(rows)
            metadata = attn_metadata
            if self.sparse and attn_metadata and slot_mappings:
                metadata = self.sparse.describe(attn_metadata, slot_mappings)
            context = (metadata, slot_mappings, across_dp, cudagraph_runtime_mode)
            output, hidden = self.run_pass(num_tokens_padded * width, rows, hidden, *context)
            self.attention.current = None

            ranked = self.rank(
                self.compute_draft_logits(output[:rows], 0), expanded_idx_mapping, draws[step]
            )
            for kept, new in zip(self.choices, ranked, strict=True):
                kept[:num_reqs].index_copy_(1, self.lists[step + 1], new.view(num_reqs, width, -1))

    def first_draws(self) -> Tensor:
        """The second pass's sampling noise is derived from these positions."""
        return self.sample_src_positions

    def first_hidden_states(self) -> Tensor | None:
        return self.hidden_states

    def run_pass(self, padded: int, rows: int, hidden: Any, *context: Any) -> tuple[Tensor, Any]:
        """One pass returns the hidden states for its logits, and those for the next pass."""
        self.hidden_states[:rows] = hidden[self.sources[:rows]]
        return self._run_model(padded, *context)


class EagleBranchSpeculator(BranchSpeculator, EagleTreeSpeculator): ...


class MTPBranchSpeculator(BranchSpeculator, MTPTreeSpeculator):
    def _draft_branches(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        if self.share_mtp_topk_indices:  # every pass reuses the first one's selection
            requests = torch.arange(num_reqs * self.shape.width, device=self.device)
            self.model.model.compact_topk_indices(requests // self.shape.width)
        super()._draft_branches(num_reqs, *args, **kwargs)


class Gemma4BranchSpeculator(BranchSpeculator, Gemma4TreeSpeculator): ...


class StandaloneBranchSpeculator(BranchSpeculator, StandaloneTreeSpeculator):
    def first_draws(self) -> Tensor:
        return self.input_buffers.positions

    def first_hidden_states(self) -> None: ...

    def run_pass(self, padded: int, rows: int, hidden: None, *context: Any) -> tuple[Tensor, None]:
        inputs = self.input_buffers
        return self._run_model(inputs.input_ids[:padded], inputs.positions[:padded], *context), None
