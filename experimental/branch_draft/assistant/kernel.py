"""One persistent kernel runs all of the assistant's drafting steps.

Each lane (one branch of one request) has its own group of thread blocks, and its own barrier. Every
lane computes the first step for itself, so fixed branches never wait for each other. With
best-first, a request's lanes synchronise once a step, to pick the nodes that they continue.

Mirrors vllm.model_executor.models.gemma4_mtp.Gemma4MultiTokenPredictor.forward
Mirrors vllm.model_executor.models.gemma4_mtp.Gemma4MTPDecoderLayer.forward
Mirrors vllm.model_executor.models.gemma4_mtp.Gemma4MTPAttention.forward
Mirrors vllm.model_executor.layers.hierarchical_lm_head.HierarchicalLMHead._select_and_score
Mirrors vllm.model_executor.models.gemma4_mtp.Gemma4MTP.compute_logits
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft.errors import GraftError
from graft.experimental.tree.interface.kernels import Choices, Noise, num_sms_of

from ..fork import pick
from .ends import enter, score_tokens, write_list
from .group import barrier, normalize, project, share_of
from .layer import run_layer
from .state import Batch, Model, Scratch

_FEWEST_BLOCKS = 8  # in a group. With fewer, a lane takes several times as long as vLLM's loop.
_COUNTER_STRIDE = tl.constexpr(64)  # gives a lane's two counters a cache line each
_OPTIONS = {"num_warps": 8, "num_stages": 1, "launch_cooperative_grid": True}


@triton.jit
def _of_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == lane, values, 0))


@triton.jit(do_not_specialize=["blocks"])
def _assistant_kernel(
    tokens_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    follows_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    states_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    scratches: tl.tuple,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    model: tl.tuple,
    batch: tl.tuple,
    blocks: tl.tensor,
    NOISED_ARGMAX: tl.constexpr,
    USE_FP64: tl.constexpr,
    IS_BEST_FIRST: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    SCRATCH_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,  # of a program: 1, or all on the emulator, whose programs take turns
) -> None:
    LISTS: tl.constexpr = 1 + (DEPTH - 1) * WIDTH
    first_lane, block, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, rejected = tl.load(batch.idx_mapping + request), tl.load(batch.rejected + request)
    length = tl.load(batch.lengths + request) - rejected
    last_row = (tl.load(batch.query_start_loc + request + 1) - rejected - 1).to(tl.int64)
    temperature = 0.0 if temperatures_ptr is None else tl.load(temperatures_ptr + slot)
    seed = tl.load(seeds_ptr + slot)
    lists = (tokens_ptr, scores_ptr, follows_ptr, lists_ptr)
    counters_ptr += request * WIDTH * _COUNTER_STRIDE
    states_ptr += request * DEPTH * WIDTH * model.BACKBONE
    group = (counters_ptr + first_lane * _COUNTER_STRIDE, block, blocks)
    scratch = Scratch(
        *[each + (request * WIDTH + first_lane) * SCRATCH_STRIDE for each in scratches]
    )

    # What each lane continues: a token, and the lane whose state it follows.
    sources = tl.arange(0, share_of(WIDTH, 1))
    tokens = tl.zeros_like(sources) + tl.load(batch.last_tokens + slot).to(tl.int64)
    path_scores = tl.zeros(sources.shape, tl.float32)
    for step in range(DEPTH):
        for lane in range(first_lane, first_lane + LANES):
            state_ptr = batch.hidden_states + last_row * model.BACKBONE
            if step > 0:
                source = (step - 1) * WIDTH + _of_lane(sources, lane)
                state_ptr = states_ptr + source * model.BACKBONE
            hidden = enter(_of_lane(tokens, lane), state_ptr, model, scratch.entry, group, TILES)
            for index in tl.static_range(len(model.layers)):
                table_ptr = batch.tables[index] + request * batch.table_strides[index]
                # Giving the layer a name would turn its constants into tensors.
                hidden = run_layer(
                    hidden, model, model.layers[index], table_ptr, length, scratch, group, TILES
                )
            hidden = normalize(hidden, model.norm, model.EPSILON)
            state_ptr = states_ptr + (step * WIDTH + lane) * model.BACKBONE
            project(state_ptr, model.post_projection, hidden, block, blocks, model.BACKBONE, TILES)
            draw = (temperature, seed, (length + step).to(tl.int64))
            score_tokens(hidden, draw, model, scratch, group, NOISED_ARGMAX, USE_FP64, TILES)
            if block == 0:  # in the first step, every lane writes the same list
                at = (request * LISTS + tl.load(lists_ptr + step * WIDTH + lane)) * CHOICES
                SCORED: tl.constexpr = model.OPENED * model.MEMBERS
                write_list(tokens_ptr + at, scores_ptr + at, scratch, SCORED, CHOICES)

        if step + 1 < DEPTH:
            if IS_BEST_FIRST:
                member, members = first_lane * blocks + block, WIDTH // LANES * blocks
                barrier(counters_ptr + _COUNTER_STRIDE // 2, member, members)
                tokens, sources, path_scores = pick(
                    *lists, path_scores, request, step + 1, member == 0, True, WIDTH, LISTS, CHOICES
                )
            else:
                barrier(*group)
                is_own = (sources >= first_lane) & (sources < first_lane + LANES)
                own_list = request * LISTS + tl.load(lists_ptr + step * WIDTH + sources, is_own, 0)
                rank = tl.where(step == 0, sources, 0)
                tokens = tl.load(tokens_ptr + own_list * CHOICES + rank, is_own, 0)


class SingleLaunch:
    """One launch fills a speculator's `choices` and `follows`, as its K passes would."""

    def __init__(
        self,
        model: Model,
        choices: Choices,
        follows: Tensor,
        lists: Tensor,  # [K, W], from `list_of`
        is_best_first: bool,
        tiles: int | None = None,  # of a phase, and so the most blocks that a group can use
    ) -> None:
        self.model, self.outputs, device = model, (*choices, follows, lists), lists.device
        depth, self.width = lists.shape
        self.tiles = tiles or (64 if lists.is_cuda else 1)
        self.most_requests = requests = self.room(device, self.width, len(follows))
        lanes = requests * self.width

        sizes = [-(-size // 32) * 32 for size in _scratch_sizes(model, self.tiles)]
        self.scratches = torch.zeros(lanes, sum(sizes), device=device).split(sizes, 1)
        self.states = model.head.new_zeros(requests, depth, self.width, model.BACKBONE.value)
        self.counters = torch.zeros(lanes, _COUNTER_STRIDE.value, device=device).int()
        self.constants = (
            is_best_first,
            depth,
            self.width,
            follows.shape[2],
            sum(sizes),
            self.tiles,
        )

    @staticmethod
    def room(device: torch.device, width: int, requests: int) -> int:
        """The number of SMs limits how many of the requests one launch can take."""
        if device.type != "cuda":
            return requests
        return min(requests, num_sms_of(device) // (_FEWEST_BLOCKS * width))

    def __call__(
        self,
        batch: Batch,
        noise: Noise,
        is_noised: bool = True,  # or else the lists are ranked by the logits alone
        blocks: int | None = None,  # of a group; default: as many as fit and are of use
        **options: Any,
    ) -> None:
        requests, is_cuda = len(batch.idx_mapping), self.counters.is_cuda
        groups = requests * self.width
        if requests > self.most_requests:
            raise GraftError(f"One launch drafts for at most {self.most_requests} requests.")
        num_sms = num_sms_of(self.counters.device) if is_cuda else groups
        blocks = blocks or min(self.tiles, _power_of_2_under(num_sms // groups))
        # A block that is waited for must be running. One always fits on a processor, and in a
        # cooperative launch the driver starts all blocks together or refuses.
        if groups * blocks > num_sms:
            raise GraftError(
                f"{groups} groups of {blocks} blocks do not fit on {num_sms} processors."
            )
        _assistant_kernel[(self.width if is_cuda else 1, blocks, requests)](
            *self.outputs,
            self.states,
            self.counters,
            self.scratches,
            noise.temperatures if is_noised else None,
            noise.seeds,
            self.model,
            batch,
            blocks,
            noise.argmax,
            noise.use_fp64,
            *self.constants,
            LANES=1 if is_cuda else self.width,
            # In tiny tiles, fusion lets two threads' copies of one sum differ in the last bit.
            **_OPTIONS | {"enable_fp_fusion": self.model.HIDDEN.value >= 256} | options,
        )


def _power_of_2_under(number: int) -> int:
    return 1 << number.bit_length() - 1


def _scratch_sizes(model: Model, tiles: int) -> list[int]:
    """The sizes are in the order of the fields of `Scratch`."""
    hidden, heads = model.HIDDEN.value, model.HEADS.value
    head = max(layer.HEAD.value for layer in model.layers)
    parts, scored = heads * share_of(tiles, heads), model.OPENED.value * model.MEMBERS.value
    attention = [heads * head, parts * head, parts, heads * hidden]
    return [hidden, *attention, tiles * hidden, model.CENTROIDS.value, scored, scored]
