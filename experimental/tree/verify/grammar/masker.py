"""The scheduler's side: builds a step's masks, in place of vLLM's, which are those of chains.

Mirrors vllm.v1.structured_output.StructuredOutputManager.grammar_bitmask
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids_in_output
"""

import time
import zlib
from functools import lru_cache, partial

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from graft.engine.state import SchedulerState

from ...build.hints import HINT_TOKENS
from ...config import shape_of
from .allowance import Allowance
from .messages import NO_MASK, Masks, Tree
from .outlook import stretches
from .traversal import CopyingTraversal, Traversal
from .workload import Workload

_HINTS_SHARE = 1 / 8  # of the masks' time, at most
_GRAMMARS_KEPT = 256
_STRETCHES_KEPT, _LONGEST_STRETCH = 4096, 16 * HINT_TOKENS


def mask_trees(scheduler: Scheduler) -> None:
    config, allowance = scheduler.vllm_config, Allowance()
    shape = shape_of(config.speculative_config)
    # Otherwise a run is repeatable, or each rank has its own scheduler: the clock may have no say.
    has_one_scheduler = config.parallel_config.distributed_executor_backend != "external_launcher"
    if (shape.is_tuned or shape.is_auto) and has_one_scheduler:
        SchedulerState.of(scheduler).observers.append(allowance.see_result)
    stock = scheduler.structured_output_manager
    scheduler.structured_output_manager = TreeMasker(stock, allowance, shape.is_calibrated)


@lru_cache(_GRAMMARS_KEPT)
def _number_of(grammar: object) -> int:
    """The same in every process, and never 0."""
    return 1 + zlib.crc32(ascii(grammar).encode())


def _without_dead_end(drafts: list[int]) -> list[int]:
    end = len(drafts)
    while end and drafts[end - 1] < 0:
        end -= 1
    return drafts[:end]


class TreeMasker(StructuredOutputManager):
    def __init__(
        self, stock: StructuredOutputManager, allowance: Allowance, gives_hints: bool = False
    ) -> None:
        self.__dict__.update(vars(stock))  # which goes on compiling the grammars
        self.allowance, self.gives_hints, self.turn = allowance, gives_hints, 0
        self.encode = lru_cache(_STRETCHES_KEPT)(self._encode)
        self.workload = Workload()
        self.room = np.empty(
            (0, -(-self.vllm_config.model_config.get_vocab_size() // 32)), np.int32
        )

    def trim_spec_tokens(self, request: Request, spec_tokens: list[int]) -> list[int]:
        """Nodes that follow a forbidden one may be allowed, and a whole tree has a CUDA graph."""
        return spec_tokens

    def grammar_bitmask(
        self,
        requests: dict[str, Request],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> Masks:
        names, allowed = structured_output_request_ids, self.allowance.seconds()
        deadline = time.perf_counter() + allowed
        drafts = [scheduled_spec_decode_tokens.get(name, []) for name in names]
        of_node = np.full((len(names), 1 + max(map(len, drafts))), NO_MASK, np.int32)
        drafts = [_without_dead_end(each) for each in drafts]
        starts = np.cumsum([0, *(len(each) + 1 for each in drafts)])
        if len(self.room) < starts[-1]:
            self.room = np.empty((starts[-1], self.room.shape[1]), np.int32)

        def fill(index: int, seconds: float) -> None:
            bits = self.room[starts[index] : starts[index + 1]]
            rows = self._fill(requests[names[index]], drafts[index], bits, seconds)
            of_node[index, : len(rows)] = rows

        self.workload.run(fill, len(names), allowed)

        # Only the masks in use travel.
        has_mask = of_node != NO_MASK
        rows = (of_node + starts[:-1, None])[has_mask]
        used, of_node[has_mask] = np.unique(rows, return_inverse=True)
        deadline = min(deadline, time.perf_counter() + _HINTS_SHARE * allowed)
        hints = self._hints([requests[name] for name in names], deadline)
        keys = (requests[name].structured_output_request.structured_output_key for name in names)
        return Masks(self.room[used], of_node, hints, [*map(_number_of, keys)])

    def _hints(self, requests: list[Request], deadline: float) -> np.ndarray | None:
        """In the time that the masks have left. Requests take turns, since a hint lasts."""
        if not self.gives_hints:
            return None
        hints = np.full((len(requests), HINT_TOKENS), -1, np.int32)
        for _ in requests:
            if time.perf_counter() > deadline:
                break
            self.turn = (self.turn + 1) % len(requests)
            grammar = requests[self.turn].structured_output_request.grammar
            if isinstance(grammar, XgrammarGrammar) and not grammar.is_terminated():
                texts = (text[:_LONGEST_STRETCH] for text in stretches(grammar.matcher))
                tokens = [token for text in texts for token in self.encode(text)][:HINT_TOKENS]
                hints[self.turn, : len(tokens)] = tokens
        return hints if hints.max() >= 0 else None

    def _encode(self, text: str) -> list[int]:
        """With -1 after it, and in place of a token that the model lacks."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        size = self.vllm_config.model_config.get_vocab_size()
        return [*(token if token < size else -1 for token in tokens), -1]

    def _fill(
        self, request: Request, drafts: list[int], bits: np.ndarray, seconds: float
    ) -> np.ndarray:
        structured = request.structured_output_request
        must_copy = CopyingTraversal.is_needed(structured.grammar, structured.params.grammar)
        kind = CopyingTraversal if must_copy else Traversal
        traversal = kind(structured.grammar, Tree.unpack(drafts), bits, seconds)
        bounds_of = partial(self._get_constraint_bounds, request)
        if bounds_of([]).constraint_start == 0:
            traversal.from_grammar()
        else:
            traversal.from_reasoning(bounds_of, self._masked_reasoning_ends(request))
        return traversal.of_node
