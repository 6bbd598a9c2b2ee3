"""The base of every tree speculator, which builds trees from the drafter's candidates.

The speculator for trees with no draft model is here too.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ..build.answers import NOBODY, News
from ..build.best_first import build_best_first
from ..build.memory import memorize
from ..build.star import build_star
from ..build.tuned import TunedBuilder
from ..config import shape_of
from ..trees import Choices, Trees
from .ranks import from_first_rank


def _drafting_temperature(params: SamplingParams) -> float:
    """The temperature to rank drafts at: 0 if a tight filter makes the target nearly greedy."""
    is_tight = params.top_k == 1 or params.top_p < 0.5 or params.min_p > 0.5
    return 0.0 if is_tight else params.temperature


class Proposer(BaseSpeculator):
    choices: Choices
    follows: Tensor | None
    takes_unequal_trees = True  # whose sizes only the device knows
    mean_nodes: int | None = None  # that the next step verifies, if it cuts the trees unequally
    drafted_depth: int | None = None  # of the last `draft`, if it stopped short of K

    def allocate_trees(
        self, config: VllmConfig, device: torch.device, requests: RequestState | None
    ) -> None:
        self.shape = shape = shape_of(config.speculative_config)
        slots = config.scheduler_config.max_num_seqs
        self.trees = Trees.allocate(slots, shape.nodes, shape.max_depth, device)
        self.temperatures = torch.zeros(slots, device=device)
        self.tuned = None
        if shape.is_calibrated:
            self.tuned = TunedBuilder(self.trees, requests, shape.memory)
        self.target_vocabulary = config.model_config.get_vocab_size()
        # A drafter may pad its vocabulary further than the target. Tuned scores leave that out.
        drafter = config.speculative_config.draft_model_config
        self.may_overshoot = not self.tuned and drafter.get_vocab_size() > self.target_vocabulary
        self.arrivals: dict[int, SamplingParams] = {}  # by slot
        self.owners: dict[int, int] = {}  # of the arrivals, by slot
        self.own_temperatures: dict[int, float] = {}  # by slot
        self.drafts_chains = False

    def draft_chains(self, is_on: bool) -> None:
        """Switch to the drafter's first choices alone, as stock vLLM drafts, or back."""
        if is_on != self.drafts_chains:
            self.drafts_chains = is_on
            self.trees.is_chain.fill_(is_on)
            for slot in self.own_temperatures:
                self._set_temperature(slot)

    def _set_temperature(self, slot: int) -> None:
        self.temperatures[slot].fill_(0 if self.drafts_chains else self.own_temperatures[slot])

    def begin_step(self, step: SchedulerOutput) -> None:
        """Runs before the step reuses any KV block."""

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.arrivals[req_index] = new_req_data.sampling_params
        if self.shape.memory:
            self.owners[req_index] = NOBODY

    def take_news(self, news: News) -> None:
        """With --memory, in a step that has any: after `add_request`, and before `propose`."""
        assert self.tuned and self.tuned.memory
        slots = self.tuned.requests.req_id_to_index
        self.owners |= {slots[name]: owner for name, owner in news.owners.items()}
        if news.answers:
            memorize(self.tuned.memory, news.answers)

    def _set_up_arrivals(self) -> None:
        """Prepare the slots of new requests. Called only in steps that draft, to spare the rest."""
        while self.arrivals:
            slot, params = self.arrivals.popitem()
            self.own_temperatures[slot] = _drafting_temperature(params)
            self._set_temperature(slot)
            if self.tuned:
                self.tuned.lookup.forget(slot)
                if self.tuned.memory:
                    self.tuned.memory.owners[slot].fill_(self.owners.pop(slot))

    def reset_state(self) -> None:
        super().reset_state()
        if self.tuned:
            self.tuned.reset()

    def draft(self, batch: InputBatch, *args: Any, nodes: int, **kwargs: Any) -> None:
        """Fill `choices` and `follows`. Takes the arguments of `propose`."""

    def has_room_for(self, batch: InputBatch) -> bool:
        """Whether the drafter's buffers hold the batch, as they do any that the scheduler makes."""
        return True

    def propose(
        self,
        input_batch: InputBatch,
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Run the drafter and build the trees: [requests, N] tokens, with -1 for a dead node."""
        nodes = self.shape.nodes if num_speculative_tokens is None else num_speculative_tokens
        is_dummy = kwargs.get("dummy_run")
        if nodes:
            self._set_up_arrivals()
        # A dummy run has all the requests that its CUDA graph takes, unless ranks agree on fewer.
        if not is_dummy or kwargs.get("dp_sync_state") or self.has_room_for(input_batch):
            self.draft(input_batch, *args, nodes=nodes, **kwargs)
        slots = input_batch.idx_mapping
        # An idle data-parallel rank makes dummy runs, on slots that may be in use.
        if nodes == 0 or is_dummy:
            return slots.new_zeros(len(slots), self.shape.nodes)
        _, _, _, _, num_sampled, *_ = args
        drafts = self.build(slots, num_sampled, nodes)
        if self.may_overshoot:
            drafts.masked_fill_(drafts >= self.target_vocabulary, -1)
        survival = self.tuned.scratch.survival if self.tuned else None
        return from_first_rank(drafts, slots, self.trees.parents, survival)

    def build(self, slots: Tensor, num_sampled: Tensor, nodes: int) -> Tensor:
        choices, follows = self.choices, self.follows
        if self.tuned:
            step = (slots, num_sampled, nodes, self.drafted_depth)
            return self.tuned(choices, follows, self.temperatures, *step)
        if self.shape.builder == "star":
            return build_star(choices.along_chain(self.shape.depth), self.trees, slots)
        return build_best_first(choices, self.trees, slots, follows)


class LookupSpeculator(Proposer):
    """Trees from the request's own text alone."""

    draft_attn_layer_names: frozenset[str] = frozenset()
    draft_token_confidence_probs = None  # which the runner passes to `RaggedTrees`

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        self.allocate_trees(vllm_config, device, req_states)
        self.choices, self.follows = Choices.allocate((1, 0, 1), device), None

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None: ...

    def capture(self) -> None: ...
