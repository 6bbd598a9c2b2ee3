"""`TreeMasker` builds a step's masks for the scheduler. vLLM's own would be those of chains.

Mirrors vllm.v1.structured_output.StructuredOutputManager.grammar_bitmask
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids
Mirrors vllm.v1.core.sched.scheduler.Scheduler.update_draft_token_ids_in_output
"""

import math
import time
import zlib
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from ...candidates.hints import HINT_TOKENS
from ...grammar.allowance import MOST_SECONDS, Allowance
from ...grammar.messages import NO_MASK, Forest, Masks
from ...grammar.outlook import Outlook
from ...grammar.workload import Workload
from ...rounding import cdiv
from ..config import shape_of
from .traversal import CopyingTraversal, Traversal, is_filled

_HINTS_SHARE = 1 / 8  # of the masks' time, at most
_STRETCHES_KEPT, _LONGEST_STRETCH = 4096, 16 * HINT_TOKENS


class _Source(NamedTuple):
    """A grammar's text may be long, so these facts are read from it only once."""

    number: int  # the same in every process, and never 0
    must_copy: bool

    @classmethod
    def of(cls, request: Request) -> "_Source":
        structured = request.structured_output_request
        return cls(
            1 + zlib.crc32(ascii(structured.structured_output_key).encode()),
            CopyingTraversal.is_needed(structured.grammar, structured.params.grammar),
        )


def _in_use(
    room: np.ndarray, rows: np.ndarray, starts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """`rows` has each node's row within its own tree. The result is as in `Masks`."""
    sizes, is_used = np.diff(starts), is_filled(room)
    is_used[starts[:-1]] = True  # a root has its mask, even if that allows nothing
    own = np.repeat(starts[:-1], sizes) + rows
    is_used &= own == np.arange(len(own))
    places = np.where(is_used, is_used.cumsum() - 1, NO_MASK)
    of_node = np.full((len(sizes), width), NO_MASK, np.int32)
    of_node[np.arange(width) < sizes[:, None]] = np.where(rows == NO_MASK, NO_MASK, places[own])
    return np.flatnonzero(is_used), of_node


class TreeMasker(StructuredOutputManager):
    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        shape = shape_of(config.speculative_config)
        # Where each rank has its own scheduler, the clock has no say. The nodes bound the work.
        is_alone = config.parallel_config.distributed_executor_backend != "external_launcher"
        self.allowance = Allowance(MOST_SECONDS if is_alone else math.inf)
        self.follows_steps = is_alone and (shape.is_tuned or shape.is_auto)  # others must repeat
        self.gives_hints, self.turn = shape.is_calibrated, 0
        self.encode = lru_cache(_STRETCHES_KEPT)(self._encode)
        self.workload = Workload()
        self.sources: WeakKeyDictionary[Request, _Source] = WeakKeyDictionary()
        self.outlook: Outlook | None = None
        self.room = np.empty(
            (0, cdiv(self.vllm_config.model_config.get_vocab_size(), 32)), np.int32
        )

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        # The engine spins through empty steps while a request waits for its grammar to compile.
        if self.follows_steps and step.total_num_scheduled_tokens:
            self.allowance.count_step()

    def trim_spec_tokens(self, request: Request, spec_tokens: list[int]) -> list[int]:
        """No draft is trimmed: later nodes may be allowed, and a whole tree has a CUDA graph."""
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
        forest, masked = Forest.unpack(drafts), [requests[name] for name in names]
        starts = forest.starts
        if len(self.room) < starts[-1]:
            self.room = np.empty((starts[-1] * 5 // 4, self.room.shape[1]), np.int32)
        room, rows = self.room[: starts[-1]], np.full(starts[-1], NO_MASK, np.int32)
        sources = [self._source(request) for request in masked]

        def fill(index: int, seconds: float) -> None:
            own, request = slice(starts[index], starts[index + 1]), masked[index]
            kind = CopyingTraversal if sources[index].must_copy else Traversal
            grammar = request.structured_output_request.grammar
            self._start(request, kind(grammar, forest.tree(index), room[own], rows[own], seconds))

        self.workload.run(fill, len(names), allowed)
        used, of_node = _in_use(room, rows, np.array(starts), 1 + max(map(len, drafts)))
        deadline = min(deadline, time.perf_counter() + _HINTS_SHARE * allowed)
        numbers = [each.number for each in sources]
        return Masks(room, used, of_node, numbers, self._hints(masked, deadline))

    def _source(self, request: Request) -> _Source:
        if (source := self.sources.get(request)) is None:
            source = self.sources[request] = _Source.of(request)
        return source

    def _start(self, request: Request, traversal: Traversal) -> None:
        bounds_of = partial(self._get_constraint_bounds, request)
        if bounds_of([]).constraint_start == 0:
            traversal.from_grammar()
        else:
            traversal.from_reasoning(bounds_of, self._masked_reasoning_ends(request))

    def _hints(self, requests: list[Request], deadline: float) -> np.ndarray | None:
        """Hints get the time that the masks have left. Requests take turns, since a hint lasts."""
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
        """The tokens end with -1, which also stands for one that the model lacks."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        size = self.vllm_config.model_config.get_vocab_size()
        return [*(token if token < size else -1 for token in tokens), -1]
