"""These logits processors follow a node's own path. vLLM's would count every earlier node.

Mirrors vllm.v1.worker.gpu.sample.penalties.PenaltiesState.apply
Mirrors vllm.v1.worker.gpu.sample.bad_words.BadWordsState.apply
Mirrors vllm.v1.worker.gpu.sample.thinking_budget.ThinkingBudgetState.apply
Mirrors vllm.v1.worker.gpu.sample.thinking_budget.apply_thinking_budget
"""

import copy

from torch import Tensor
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.thinking_budget import (
    _COLD_SCAN_BLOCK,
    ThinkingBudgetState,
    _update_committed_marker_cache_kernel,
)
from vllm.v1.worker.gpu.states import RequestState

from ..trees import Trees
from ..verify.bad_words import BadWords, ban_bad_words
from ..verify.history import Text
from ..verify.penalties import Penalties, apply_penalties
from ..verify.thinking import Thinking, force_thinking_ends


def with_tree_processors(sampler: Sampler, trees: Trees) -> Sampler:
    """The returned sampler is a shallow copy, which shares the requests' state."""
    view, requests = copy.copy(sampler), sampler.req_states

    def for_trees(processor: object) -> object:
        if isinstance(processor, PenaltiesState):
            return TreePenalties(processor, trees)
        if isinstance(processor, BadWordsState):
            return TreeBadWords(processor, requests, trees)
        return processor

    view.logits_processors = [*map(for_trees, sampler.logits_processors)]
    if sampler.thinking_budget_state.enabled:
        view.thinking_budget_state = TreeThinking(sampler.thinking_budget_state, requests, trees)
    return view


def _text(requests: RequestState) -> Text:
    return Text(requests.all_token_ids.gpu, requests.total_len.gpu, requests.prompt_len.gpu)


class TreePenalties:
    def __init__(self, state: PenaltiesState, trees: Trees) -> None:
        self.state, self.trees = state, trees

    def apply(self, logits: Tensor, rows: LogitsContext) -> Tensor:
        state = self.state
        if state.use_penalty[rows.idx_mapping_np].any():
            penalties = Penalties(
                state.repetition_penalty.gpu,
                state.frequency_penalty.gpu,
                state.presence_penalty.gpu,
                state.prompt_bin_mask,
                state.output_bin_counts,
            )
            nodes = (rows.expanded_idx_mapping, rows.expanded_local_pos)
            apply_penalties(logits, *nodes, penalties, self.trees)
        return logits


class TreeBadWords:
    def __init__(self, state: BadWordsState, requests: RequestState, trees: Trees) -> None:
        self.state, self.requests, self.trees = state, requests, trees

    def apply(self, logits: Tensor, rows: LogitsContext) -> Tensor:
        state = self.state
        if most := int(state.num_bad_words.np[rows.idx_mapping_np].max()):
            words = BadWords(
                state.bad_word_token_ids.gpu, state.bad_word_offsets.gpu, state.num_bad_words.gpu
            )
            nodes = (rows.expanded_idx_mapping, rows.expanded_local_pos)
            ban_bad_words(logits, *nodes, words, most, _text(self.requests), self.trees)
        return logits


class TreeThinking:
    def __init__(self, state: ThinkingBudgetState, requests: RequestState, trees: Trees) -> None:
        self.state, self.requests, self.trees = state, requests, trees
        self.is_compiled = False

    def apply(self, logits: Tensor, rows: LogitsContext) -> None:
        state = self.state
        # No request of vLLM's warm-up has a budget, so the first call runs without one.
        if self.is_compiled and not state.use_thinking_budget[rows.idx_mapping_np].any():
            return
        self.is_compiled = True
        text = _text(self.requests)
        thinking = Thinking(
            state.thinking_token_budget.gpu,
            state.cached_last_start,
            state.cached_last_end,
            state.reasoning_start_token_ids,
            state.natural_reasoning_end_token_ids,
            state.reasoning_end_token_ids,
        )
        self._find_markers(rows.idx_mapping, thinking, text)
        nodes = (rows.expanded_idx_mapping, rows.expanded_local_pos)
        force_thinking_ends(logits, *nodes, thinking, text, self.trees)

    def _find_markers(self, idx_mapping: Tensor, thinking: Thinking, text: Text) -> None:
        """vLLM's own kernel searches the text, since steps without drafts use its results too."""
        start, end = len(thinking.start), len(thinking.end)
        _update_committed_marker_cache_kernel[(len(idx_mapping),)](
            idx_mapping,
            thinking.budgets,
            text.tokens,
            text.tokens.stride(0),
            text.lengths,
            thinking.last_starts,
            thinking.last_ends,
            self.state.cached_scan_pos,
            thinking.start,
            thinking.end,
            START_LEN=start,
            NATURAL_END_LEN=end,
            MAX_LEN=max(start, end),
            BLOCK=_COLD_SCAN_BLOCK,
        )
