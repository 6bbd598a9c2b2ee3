"""`TunedBuilder` makes best-first trees and paths with tuned scores, and holds what it learns.

Each call learns from the last step's outcome, adds the new tokens to the n-gram tables, and then
builds the next trees.
"""

from collections.abc import Sequence

from torch import Tensor

from ..batch import TreeBatch
from ..candidates.answers import Answer
from ..candidates.arrivals import Arrival
from ..candidates.choices import Candidates
from ..candidates.hints import Hints, add_hints
from ..candidates.lookup import Lookup, remember
from ..candidates.memory import Memory, memorize, warm_up
from ..candidates.sketches import GrammarSketches, Sketches, sketch
from ..candidates.successors import Successors
from ..rounding import next_power_of_2
from ..shape import Shape
from ..trees import Trees
from ..verify.masks import DeviceMasks
from .builder import Builder, GrammarClues
from .calibration import Calibration, Evidence, learn
from .tuned_kernel import Scratch, build_tuned

_ENTRIES_A_TOKEN = 16  # four runs end at each token, in a table that is a quarter full
_MEMORY_SHARE = 0.004  # of the GPU's, for all the tables


class TunedBuilder(Builder):
    def __init__(
        self,
        shape: Shape,
        trees: Trees,
        vocab_size: int,
        max_model_len: int,
        gpu_bytes: int,
        successors: Successors | None = None,
    ) -> None:
        super().__init__(shape, trees)
        max_num_reqs, device = len(trees.parents), trees.parents.device
        affordable = int(gpu_bytes * _MEMORY_SHARE) // (8 * max_num_reqs)
        entries = min(
            next_power_of_2(_ENTRIES_A_TOKEN * max_model_len),
            1 << (affordable.bit_length() - 1),
        )
        self.lookup = Lookup.allocate(max_num_reqs, entries, device)
        self.memory = Memory.allocate(max_num_reqs, shape.memory, device) if shape.memory else None
        self.sketches = Sketches.allocate(device)
        self.owners = (
            self.memory.owners if self.memory else self.sketches.owners.new_zeros(max_num_reqs)
        )
        self.successors = successors
        self.calibration = Calibration.prior(device, bool(successors))
        self.evidence, self.scratch = Evidence.like(trees), Scratch.like(trees)
        self.survival, self.vocab_size = self.scratch.survival, vocab_size

    def add_request(self, arrival: Arrival) -> None:
        self.lookup.forget(arrival.slot)
        self.owners[arrival.slot].fill_(arrival.owner)
        if self.successors:
            self.successors.add_request(arrival)

    def remember(self, answers: Sequence[Answer]) -> None:
        assert self.memory
        memorize(self.memory, answers)

    def reset(self) -> None:
        priors = Calibration.prior(self.owners.device, bool(self.successors))
        for learned, prior in zip(self.calibration, priors, strict=True):
            learned.copy_(prior)
        if self.memory:  # warm-up's requests bypass the scheduler, and so leave no answers
            warm_up(self.memory)

    def forget(self) -> None:
        self.reset()
        if self.memory:
            self.memory.table.zero_()
        if self.successors:
            self.successors.shared.zero_()
            self.successors.own.zero_()

    def see_masks(
        self, batch: TreeBatch, masks: DeviceMasks, cu_num_logits: Tensor
    ) -> GrammarClues:
        hints = None if masks.hints is None else Hints(masks.requests, masks.hints)
        assert masks.grammars is not None
        sketches = GrammarSketches(self.sketches, masks.grammars, self.owners)
        rows = (masks.bits, masks.of_node, masks.requests, cu_num_logits, batch.idx_mapping)
        sketch(sketches, self.scratch.hashes, *rows, self.trees)
        return GrammarClues(hints, sketches)

    def see_logits(
        self, logits: Tensor, cu_num_logits: Tensor, idx_mapping: Tensor, num_sampled: Tensor
    ) -> None:
        if self.successors:
            rows = (cu_num_logits, idx_mapping, num_sampled)
            self.successors.teach(logits, self.scratch.hashes, *rows, self.trees)

    def build(
        self, batch: TreeBatch, candidates: Candidates, num_sampled: Tensor, clues: GrammarClues
    ) -> Tensor:
        calibration, lookup, trees = self.calibration, self.lookup, self.trees
        new_text = (batch.all_token_ids, batch.total_len, batch.idx_mapping, num_sampled)
        outcome = (batch.total_len, batch.last_sampled_tokens, batch.idx_mapping, num_sampled)
        learn(calibration, self.evidence, lookup, *outcome, trees, bool(self.memory))
        remember(lookup, *new_text)
        if clues.hints:
            add_hints(lookup, clues.hints, *new_text)
        return build_tuned(
            candidates.choices,
            candidates.follows,
            lookup,
            calibration,
            candidates.temperatures,
            self.evidence,
            self.scratch,
            trees,
            batch.idx_mapping,
            batch.plan.nodes,
            self.memory,
            candidates.depth,
            clues.sketches,
            self.vocab_size,
            self.shape.is_path,
            self.successors,
        )
