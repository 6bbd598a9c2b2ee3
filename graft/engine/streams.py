"""A request gets its output in the chunks that one token a step would give.

Many of vLLM's tool and reasoning parsers miss a marker that shares its chunk with other tokens.
Every API reads a request's `RequestOutputCollector`, which also merges steps when the reader lags.
So the outputs are split as they leave it, and a slow reader's backlog stays one merged output.

Uses vllm.logprobs.Logprob
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import RequestOutputCollector

from graft.engine import routes


def needs_splitting(params: SamplingParams) -> bool:
    """An output is split if the response to its request depends on where the chunks end."""
    if params.output_kind != RequestOutputKind.DELTA:
        return False
    # Text that may start a stop string is held back, and logprobs are placed by the text so far.
    return routes.may_parse() or (bool(params.stop) and params.logprobs is not None)


@dataclass
class _Choice:
    """A choice is one of a request's n sequences. It decodes each token again, for its text."""

    detokenizer: IncrementalDetokenizer
    interval: int  # vLLM sends the first token alone, and then this many at a time
    cumulative_logprob: float = 0.0
    held: RequestOutput | None = None  # the tokens of an interval that is not full yet

    def take(self, merged: CompletionOutput, position: int) -> CompletionOutput:
        """One token's part is cut from `merged`, which itself becomes the last part.

        So that part keeps the finish reason. After an abort it may have no token.
        """
        span = slice(position, position + 1)
        token_ids, part = list(merged.token_ids[span]), merged
        if span.stop < len(merged.token_ids):
            part = CompletionOutput(merged.index, "", token_ids, None, None)
        # The engine's stop token is not text. The reason of a stop string is that string.
        is_stop_token = part.finish_reason == "stop" and not isinstance(part.stop_reason, str)
        self.detokenizer.update(token_ids, is_stop_token)
        part.text = self.detokenizer.get_next_output_text(part.finished(), delta=True)
        part.token_ids = token_ids
        if merged.logprobs:
            part.logprobs = merged.logprobs[span]
            self.cumulative_logprob += part.logprobs[0][token_ids[0]].logprob
            part.cumulative_logprob = self.cumulative_logprob
        if merged.sampling_mask is not None:
            part.sampling_mask = SamplingMask(merged.sampling_mask.token_ids[span])
        return part

    def release(self, output: RequestOutput) -> RequestOutput | None:
        """The last token taken joins the chunk, which is returned once it is complete."""
        if self.held is not None:
            self.held.add(output, aggregate=True)
            output, self.held = self.held, None
        is_full = (self.detokenizer.num_output_tokens() - 1) % self.interval == 0
        if is_full or output.outputs[0].finished():
            return output
        self.held = output
        return None


def _split(merged: RequestOutput, choices: list[_Choice]) -> Iterator[RequestOutput]:
    """`merged` is split into the chunks that it completes, and becomes its last token's output."""
    completions = merged.outputs
    for completion in completions:
        choice = choices[completion.index]
        for position in range(len(completion.token_ids) or 1):
            part = choice.take(completion, position)
            if part is completions[-1]:
                output, merged.outputs = merged, [part]
            else:
                output = RequestOutput(**vars(merged) | {"outputs": [part], "finished": False})
                # The prompt's logprobs go out once.
                merged.prompt_logprobs = merged.prompt_logprobs and []
                merged.prompt_token_id_logprobs = None
            if chunk := choice.release(output):
                yield chunk


class TokenCollector(RequestOutputCollector):
    """Each token gets its own output, or each stream interval does if one is set."""

    def __init__(
        self, request: EngineCoreRequest, tokenizer: TokenizerLike | None, stream_interval: int
    ) -> None:
        params = request.sampling_params
        super().__init__(params.output_kind, request.request_id)
        tokenizer = tokenizer if params.detokenize else None
        interval = max(stream_interval, params.stream_interval or 1)
        self.choices = [
            _Choice(IncrementalDetokenizer.from_new_request(tokenizer, request), interval)
            for _ in range(params.n)
        ]
        self.chunks: Iterator[RequestOutput] = iter(())

    def get_nowait(self) -> RequestOutput | None:
        while (chunk := next(self.chunks, None)) is None:
            if (merged := super().get_nowait()) is None:
                return None
            self.chunks = _split(merged, self.choices)
        return chunk

    async def get(self) -> RequestOutput:
        while (chunk := self.get_nowait()) is None:
            await self.ready.wait()
        return chunk
