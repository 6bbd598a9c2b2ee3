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
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import PIN_MEMORY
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
from .traversal import CopyingTraversal, Traversal, masked_rows

# Of the masks' time, hints take at most this much, and only in its first half. Where the masks take
# longer, the CPU has nothing to spare.
_HINTS_SHARE, _HINTS_END = 1 / 8, 1 / 2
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


class TreeMasker(StructuredOutputManager):
    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        shape = shape_of(config.speculative_config)
        # Where each rank has its own scheduler, the clock has no say. The nodes bound the work.
        executor = config.parallel_config.distributed_executor_backend
        is_alone = executor != "external_launcher"
        self.allowance = Allowance(MOST_SECONDS if is_alone else math.inf)
        self.follows_steps = is_alone and (shape.is_tuned or shape.is_auto)  # others must repeat
        self.gives_hints, self.turn = shape.is_calibrated, 0
        self.encode = lru_cache(_STRETCHES_KEPT)(self._encode)
        self.workload = Workload()
        self.sources: WeakKeyDictionary[Request, _Source] = WeakKeyDictionary()
        self.outlook: Outlook | None = None
        self.words = cdiv(config.model_config.get_vocab_size(), 32)
        self.pins = PIN_MEMORY and executor in ("uni", "external_launcher")  # the worker is here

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
        hints_end = time.perf_counter() + _HINTS_END * allowed
        drafts = [scheduled_spec_decode_tokens.get(name, []) for name in names]
        forest, masked = Forest.unpack(drafts), [requests[name] for name in names]
        starts = forest.starts
        size = (starts[-1], self.words)
        bits = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=self.pins)
        room, rows = bits.numpy(), np.full(starts[-1], NO_MASK, np.int32)
        sources = [self._source(request) for request in masked]

        def fill(index: int, seconds: float) -> None:
            own, request = slice(starts[index], starts[index + 1]), masked[index]
            kind = CopyingTraversal if sources[index].must_copy else Traversal
            grammar = request.structured_output_request.grammar
            self._start(request, kind(grammar, forest.tree(index), room[own], rows[own], seconds))

        self.workload.run(fill, len(names), allowed)
        of_node = np.full((len(names), 1 + max(map(len, drafts))), NO_MASK, np.int32)
        exists = np.arange(of_node.shape[1]) < np.diff(starts)[:, None]
        of_node[exists] = masked_rows(room, forest, rows)
        hints = self._hints(masked, min(hints_end, time.perf_counter() + _HINTS_SHARE * allowed))
        return Masks(bits, of_node, [each.number for each in sources], hints)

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
        if not self.gives_hints or time.perf_counter() > deadline:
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
                    self.outlook = Outlook(vocabulary, self.words)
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
