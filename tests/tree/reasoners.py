"""Reasoning parsers for the tiny tokenizers. vLLM loads this file as a plugin."""

from vllm.parser.engine.parser_engine import ReasoningEnd
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser


class Letters(BaseThinkingReasoningParser):
    """Reasoning starts with a, and ends with g."""

    start_token, end_token = "a", "g"


class TwoTokens(Letters):
    """It ends with two tokens, which two steps may share."""

    def is_reasoning_end_streaming(self, input_ids, delta_ids):
        return list(input_ids)[-2:] == [self.vocab["b"], self.end_token_id]


class Implicit(Letters):
    """It also ends where content starts, as it does at a tool call."""

    @property
    def implicit_reasoning_end_token_ids(self):
        return frozenset(self.vocab[each] for each in "{:")

    def find_reasoning_end(self, token_ids):
        for offset, token in enumerate(token_ids):
            if token == self.end_token_id or token in self.implicit_reasoning_end_token_ids:
                return ReasoningEnd(offset, token != self.end_token_id)
        return ReasoningEnd(len(token_ids), False)


for parser in (Letters, TwoTokens, Implicit):
    ReasoningParserManager.register_module(parser.__name__, module=parser)
