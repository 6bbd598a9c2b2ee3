"""vLLM's drafters, extended to keep their runner-up tokens and to propose trees."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ..build.shortlist import shortlist
from ..build.survival import Odds, grade_chain, predict_survival
from ..config import drafter_config
from ..noise import Noise
from ..shared_graphs import add_decode_graphs
from ..trees import Choices
from .backlog import BackloggedDFlash
from .proposer import Proposer

_FREE_CONTEXT_ROWS = 256  # up to this many rows cost DFlash little more than one row


class TreeSpeculator(Proposer, DraftModelSpeculator):
    """Makes one of vLLM's speculators propose trees. List it before that one in the bases."""

    vllm_config: VllmConfig  # the drafter's view, with K drafts

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState | None = None
    ) -> None:
        self.engine_config = vllm_config
        self.allocate_trees(vllm_config, device, req_states)
        super().__init__(drafter_config(vllm_config), device)
        self.odds = Odds.like(self.trees)
        self.choices, self.follows = self.allocate_choices()
        self.noise = Noise(
            gumbel_noised_argmax, self.temperatures, self.seeds, self.use_fp64_gumbel
        )

    def allocate_choices(self) -> tuple[Choices, Tensor | None]:
        size = (self.max_num_reqs, self.shape.depth, min(self.shape.choices, self.vocab_size))
        return Choices.allocate(size, self.device), None

    def load_draft_model(self, *args: Any) -> torch.nn.Module:
        # Loading validates the configuration again, and its CUDA graph sizes were made for N.
        own, self.vllm_config = self.vllm_config, self.engine_config
        model = super().load_draft_model(*args)
        self.vllm_config = own
        return model

    def has_room_for(self, batch: InputBatch) -> bool:
        added = batch.num_reqs * self.vllm_config.speculative_config.max_num_new_slots_for_drafting
        rows = max(batch.num_tokens, batch.num_reqs * self.num_query_per_req)
        return bool(rows + added <= self.max_num_tokens)

    def draft(self, batch: InputBatch, *args: Any, nodes: int, **kwargs: Any) -> None:
        depth = self.shape.depth if nodes else 0
        super(Proposer, self).propose(batch, *args, num_speculative_tokens=depth, **kwargs)

    def build(self, slots: Tensor, num_sampled: Tensor, nodes: int) -> Tensor:
        drafts = super().build(slots, num_sampled, nodes)
        if self.acceptance_estimator is not None:
            predictions = self.acceptance_estimator.predictions
            chain = self.choices.along_chain(self.shape.depth)
            predict_survival(drafts, chain, predictions, slots, self.trees, self.odds)
        return drafts

    def draft_survival(self) -> Tensor:
        """[slots, N]: each node's chance to be accepted. Needs an acceptance estimator."""
        return (self.tuned.scratch if self.tuned else self.odds).survival[:, 1:]

    def observe_verification(
        self, slots: Tensor, num_sampled: Tensor, num_rejected: Tensor
    ) -> None:
        """Train the acceptance estimator on the chain of first choices, which it predicts."""
        if self.acceptance_estimator is not None:
            verdict = grade_chain(slots, num_sampled, num_rejected, self.trees, self.odds)
            super().observe_verification(slots, *verdict)

    def sample_draft(
        self,
        hidden_states: Tensor,
        positions: Tensor,
        slots: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: None = None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        """Drafts the first choice, and keeps the rest. Runs inside the drafter's CUDA graph."""
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        self._maybe_predict_acceptance(logits, slots, draft_step)
        tokens, scores = self.rank(logits, slots, positions)
        for kept, new in zip(self.choices, (tokens, scores), strict=True):
            if draft_step.dim() == 0:  # one depth of every request
                kept[: len(new)].index_copy_(1, draft_step.view(1), new.unsqueeze(1))
            else:  # every depth of every request
                kept.flatten(0, 1)[: len(new)] = new
        return tokens[:, 0].contiguous()  # vLLM's kernels take no stride

    def rank(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Choices:
        """Each row's best candidate tokens, with their log-probabilities."""
        count = self.choices.tokens.shape[-1]
        if self.shape.is_tuned:
            return shortlist(logits, count, slots, positions, self.noise)
        tokens = logits.topk(count).indices
        return Choices(tokens, logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens))


class DFlashTreeSpeculator(TreeSpeculator, BackloggedDFlash):
    def begin_step(self, step: SchedulerOutput) -> None:
        self.catch_up_before(step)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # The drafter takes in the target's rows, of which a tree has N + 1.
        rows = min(num_reqs * (self.shape.nodes + 1), self.max_num_tokens)
        # Large batches get small trees, so the graph can be small. Any more rows run before it.
        return min(rows, _FREE_CONTEXT_ROWS + 4 * num_reqs) if self.shape.is_auto else rows


class ChainTreeSpeculator(TreeSpeculator):
    """For drafters that run once for each token. Their scores hold only along their own chain."""

    first_pass_rows = 1  # beyond the N nodes

    def allocate_choices(self) -> tuple[Choices, Tensor]:
        choices, _ = super().allocate_choices()
        follows = torch.full_like(choices.tokens[0], -1, dtype=torch.int32)
        follows[:-1, 0] = torch.arange(1, self.shape.depth)
        return choices, follows.expand_as(choices.tokens)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.prefill_cudagraph_manager = self.first_pass_graphs(cudagraph_mode)

    def first_pass_graphs(self, cudagraph_mode: CUDAGraphMode) -> SpeculatorCudaGraphManager:
        """CUDA graphs for the drafter's first pass, which processes every row of the tree."""
        rows = self.shape.nodes + self.first_pass_rows
        graphs = SpeculatorCudaGraphManager(
            self.vllm_config,
            self.device,
            cudagraph_mode,
            self.engine_config.get_decode_cudagraph_query_lens(rows),
        )
        add_decode_graphs(graphs)  # it may share the target's metadata, and so pads as that does
        return graphs


class StandaloneTreeSpeculator(ChainTreeSpeculator, StandaloneARSpeculator):
    first_pass_rows = 2  # the root, and the newly sampled token
    most_rows = 0  # that a request may have in this step's first pass

    def _build_attn_metadata(self, *args: Any, step: int, **kwargs: Any) -> dict[str, Any] | None:
        by_layer: dict[str, Any] | None = super()._build_attn_metadata(*args, step=step, **kwargs)
        if by_layer and step == 0:  # vLLM goes by the CPU's counts, which take the trees for equal
            for metadata in by_layer.values():
                metadata.max_query_len = max(metadata.max_query_len, self.most_rows)
        return by_layer

    def draft(self, batch: InputBatch, *args: Any, nodes: int, **kwargs: Any) -> None:
        self.most_rows = int(batch.num_scheduled_tokens.max()) + 1
        super().draft(batch, *args, nodes=nodes, **kwargs)
        if nodes == 0:  # vLLM leaves -1 there, and embeds it in a later graph's padding rows
            self.draft_tokens.zero_()
