"""Builds best-first trees with `--scores tuned`, and holds the state that this needs.

Each call learns from the last step's outcome, adds the new tokens to the n-gram tables, and then
builds the next trees.
"""

import triton
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.states import RequestState

from ..trees import Choices, Trees
from .calibration import Calibration, Evidence, learn
from .hints import Hints, add_hints
from .lookup import Lookup, remember
from .memory import Memory, warm_up
from .sketches import Guesses, Sketches, sketch
from .tuned_kernel import Scratch, build_tuned

_ENTRIES_A_TOKEN = 16  # four runs end at each token, in a table that is a quarter full
_MEMORY_SHARE = 0.004  # of the GPU's, for all the tables


class TunedBuilder:
    def __init__(self, trees: Trees, requests: RequestState, memory_tokens: int = 0) -> None:
        self.trees, self.requests = trees, requests
        slots, device = len(trees.parents), trees.parents.device
        affordable = int(current_platform.get_device_total_memory() * _MEMORY_SHARE) // (8 * slots)
        entries = min(
            triton.next_power_of_2(_ENTRIES_A_TOKEN * requests.max_model_len),
            1 << (affordable.bit_length() - 1),
        )
        self.lookup = Lookup.allocate(slots, entries, device)
        self.memory = Memory.allocate(slots, memory_tokens, device) if memory_tokens else None
        self.calibration = Calibration.prior(device)
        self.evidence, self.scratch = Evidence.like(trees), Scratch.like(trees)
        self.sketches = Sketches.allocate(device) if memory_tokens else None
        self.hints: Hints | None = None  # for this step's batch
        self.guesses: Guesses | None = None  # likewise

    def reset(self) -> None:
        """Ends vLLM's warm-up, whose requests bypass the scheduler and so leave no answers."""
        self.calibration = Calibration.prior(self.trees.parents.device)
        if self.memory:
            warm_up(self.memory)

    def see_masks(
        self, grammars: Tensor, masks: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
    ) -> Guesses:
        """With --memory, in a step that has grammars. `masks` is as for `apply_masks`."""
        assert self.memory and self.sketches
        guesses = Guesses(self.sketches, grammars)
        sketch(guesses, self.memory.owners, self.scratch.hashes, *masks, self.trees)
        return guesses

    def __call__(
        self,
        choices: Choices,
        follows: Tensor | None,
        temperatures: Tensor,
        slots: Tensor,
        num_sampled: Tensor,
        nodes: int,
        depth: int | None = None,
    ) -> Tensor:
        text, lengths = self.requests.all_token_ids.gpu, self.requests.total_len.gpu
        calibration, lookup, trees = self.calibration, self.lookup, self.trees
        last = self.requests.last_sampled_tokens
        outcome = (lengths, last, slots, num_sampled, trees)
        learn(calibration, self.evidence, lookup, *outcome, bool(self.memory))
        remember(lookup, text, lengths, slots, num_sampled)
        if self.hints:
            add_hints(lookup, self.hints, text, lengths, slots, num_sampled)
        state = (lookup, calibration, temperatures, self.evidence, self.scratch, trees)
        extras = (self.memory, depth, self.guesses, self.requests.vocab_size)
        return build_tuned(choices, follows, *state, slots, nodes, *extras)
