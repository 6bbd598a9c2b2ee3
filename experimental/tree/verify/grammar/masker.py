"""The scheduler's side: builds a step's masks, in place of vLLM's, which are those of chains.

Mirrors vllm.v1.structured_output.StructuredOutputManager.grammar_bitmask
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids_in_output
"""

import math
import time
import zlib
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from graft.engine.state import SchedulerState

from ...build.hints import HINT_TOKENS
from ...config import shape_of
from .allowance import MOST_SECONDS, Allowance
from .messages import NO_MASK, Masks, Tree
from .outlook import Outlook
from .traversal import CopyingTraversal, Traversal
from .workload import Workload

_HINTS_SHARE = 1 / 8  # of the masks' time, at most
_STRETCHES_KEPT, _LONGEST_STRETCH = 4096, 16 * HINT_TOKENS


def mask_trees(scheduler: Scheduler) -> None:
    config = scheduler.vllm_config
    shape = shape_of(config.speculative_config)
    # Where each rank has its own scheduler, the clock may have no say. The nodes bound the work.
    has_one_scheduler = config.parallel_config.distributed_executor_backend != "external_launcher"
    allowance = Allowance(MOST_SECONDS if has_one_scheduler else math.inf)
    if (shape.is_tuned or shape.is_auto) and has_one_scheduler:  # other runs are meant to repeat
        SchedulerState.of(scheduler).observers.append(allowance.see_result)
    stock = scheduler.structured_output_manager
    scheduler.structured_output_manager = TreeMasker(stock, allowance, shape.is_calibrated)


class _Source(NamedTuple):
    """What follows from a grammar's text, which is read only once since it may be long."""

    number: int  # the same in every process, and never 0
    must_copy: bool

    @classmethod
    def of(cls, request: Request) -> "_Source":
        structured = request.structured_output_request
        return cls(
            1 + zlib.crc32(ascii(structured.structured_output_key).encode()),
            CopyingTraversal.is_needed(structured.grammar, structured.params.grammar),
        )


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
        self.sources: WeakKeyDictionary[Request, _Source] = WeakKeyDictionary()
        self.outlook: Outlook | None = None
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

        masked = [requests[name] for name in names]
        for request in masked:
            if request not in self.sources:
                self.sources[request] = _Source.of(request)

        def fill(index: int, seconds: float) -> None:
            bits = self.room[starts[index] : starts[index + 1]]
            rows = self._fill(masked[index], drafts[index], bits, seconds)
            of_node[index, : len(rows)] = rows

        self.workload.run(fill, len(names), allowed)

        # Only the masks in use travel.
        has_mask = of_node != NO_MASK
        rows = (of_node + starts[:-1, None])[has_mask]
        used, of_node[has_mask] = np.unique(rows, return_inverse=True)
        deadline = min(deadline, time.perf_counter() + _HINTS_SHARE * allowed)
        numbers = [self.sources[request].number for request in masked]
        return Masks(self.room[used], of_node, self._hints(masked, deadline), numbers)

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
                if self.outlook is None:
                    vocabulary = grammar.ctx.tokenizer_info.decoded_vocab
                    self.outlook = Outlook(vocabulary, self.room.shape[1])
                stretches = self.outlook.stretches(grammar.matcher, deadline)
                texts = (text[:_LONGEST_STRETCH] for text in stretches)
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
        kind = CopyingTraversal if self.sources[request].must_copy else Traversal
        traversal = kind(structured.grammar, Tree.unpack(drafts), bits, seconds)
        bounds_of = partial(self._get_constraint_bounds, request)
        if bounds_of([]).constraint_start == 0:
            traversal.from_grammar()
        else:
            traversal.from_reasoning(bounds_of, self._masked_reasoning_ends(request))
        return traversal.of_node
