"""Send one request, and record when its tokens arrive."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from graft.client.api import Api
from graft.client.prompts.request import MESSAGES, RESPONSES, Request
from graft.control.quoting import QuotingError
from graft.errors import GraftError

_FAILED_ENDS = ("abort", "error")


@dataclass
class Timing:
    tokens: int  # summed over the choices
    first: float  # seconds from `due` to the first token
    last: float
    due: float = 0  # when the request was to be sent, on `time.perf_counter`
    later_tokens: float = 0  # The longest choice has this many after its first.
    # (seconds from `due`, tokens)
    arrivals: list[tuple[float, float]] = field(default_factory=list)
    is_streamed: bool = True


async def timed(api: Api, request: Request, due: float) -> Timing:
    body = request.body
    if body.get("use_beam_search") or body.get("prompt_logprobs"):  # vLLM streams neither
        answer = await api.json(
            request.path, request.changed(stream=None, stream_options=None).body
        )
        seconds, tokens = time.perf_counter() - due, answer["usage"]["completion_tokens"]
        return Timing(tokens, seconds, seconds, due, 0, [(seconds, tokens)], is_streamed=False)

    return (await _follow(api, request, due)).timing(due)


async def message_text(api: Api, request: Request) -> str:
    """Return the thinking, text and tool calls of a Messages answer as one string.

    The answer is streamed, since only then does vLLM return a tool call that the token limit cuts.
    """
    return "".join((await _follow(api, request, time.perf_counter())).texts)


async def _follow(api: Api, request: Request, due: float) -> "_Stream":
    stream, request = _Stream(), request.changed(stream=True)
    read = {RESPONSES: stream.read_response, MESSAGES: stream.read_message}.get(request.path)
    if read is None:
        read = stream.read_choices
        request = request.changed(stream_options={"include_usage": True}, return_token_ids=True)
    async with await api.open(request.path, request.body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event or event.get("type") in ("error", "response.failed"):
                    detail = str(event.get("response", event).get("error") or event)[:300]
                    cause = "The stream ended in an error"
                    raise QuotingError(f"{cause}: {detail}", cause=f"{cause}.")
                read(event, time.perf_counter() - due)
    stream.require_whole()
    return stream


def _text_of(event: dict[str, Any]) -> str:
    """Return what the model wrote in a Messages event, without the random ids and signatures."""
    match event:
        case {"type": "content_block_start", "content_block": {"type": "tool_use", "name": name}}:
            return f" {name} "
        case {"type": "content_block_delta", "delta": delta}:
            return delta.get("text") or delta.get("thinking") or delta.get("partial_json") or ""
    return ""


class _Stream:
    """An event with no token ids counts as one token, and the usage at the end scales the counts.

    Responses and Messages events have no ids, and neither has a chat that hides its reasoning.
    """

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []
        self.counts: Counter[int] = Counter()  # by choice
        self.ended: set[int] = set()
        self.usage: int | None = None
        self.texts: list[str] = []  # Only a Messages answer fills this.

    def read_choices(self, event: dict[str, Any], seconds: float) -> None:
        for choice in event["choices"]:
            index, delta = choice.get("index", 0), choice.get("delta") or {}
            has_text = choice.get("text") or any(delta[name] for name in delta.keys() - {"role"})
            ids = choice.get("token_ids")
            self._add(index, int(bool(has_text)) if ids is None else len(ids), seconds)
            if choice.get("finish_reason") not in (None, *_FAILED_ENDS):
                self.ended.add(index)
        if usage := event.get("usage"):
            self.usage = usage["completion_tokens"]

    def read_response(self, event: dict[str, Any], seconds: float) -> None:
        kind = event["type"]
        if kind.endswith(".delta"):
            self._add(0, 1, seconds)
        # An answer is incomplete at the token limit.
        elif kind in ("response.completed", "response.incomplete"):
            self.usage = event["response"]["usage"]["output_tokens"]
            self._add(0, 0, seconds)
            if event["response"].get("status") not in ("cancelled", "failed"):
                self.ended.add(0)

    def read_message(self, event: dict[str, Any], seconds: float) -> None:
        if text := _text_of(event):
            self.texts.append(text)
            self._add(0, 1, seconds)
        elif event["type"] == "message_delta":
            self.usage = event["usage"]["output_tokens"]
            if event["delta"].get("stop_reason"):  # an aborted request has none
                self.ended.add(0)

    def _add(self, choice: int, tokens: int, seconds: float) -> None:
        self.counts[choice] += tokens
        if tokens:
            self.arrivals.append((seconds, tokens))

    def require_whole(self) -> None:
        if not self.ended or self.counts.keys() - self.ended:
            raise GraftError("The stream ended before the answer did.")

    def timing(self, due: float) -> Timing:
        seen = self.counts.total()
        tokens = seen if self.usage is None else self.usage
        if not seen:  # a parser held all of it back
            seconds = time.perf_counter() - due
            return Timing(tokens, seconds, seconds, due, 0, [(seconds, tokens)])
        scale = tokens / seen
        arrivals = [(seconds, count * scale) for seconds, count in self.arrivals]
        later = max(self.counts.values()) * scale - 1 if len(arrivals) > 1 else 0
        return Timing(tokens, arrivals[0][0], arrivals[-1][0], due, max(later, 0), arrivals)
