"""Fetch each request's greedy answer, with the top logprobs of every token."""

import asyncio
import re
from typing import Any

from graft.client.ab import load, replay, stream
from graft.client.ab.outputs import Output, Token
from graft.client.api import Api
from graft.client.prompts.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Request
from graft.errors import GraftError

_TOP_LOGPROBS = 5
_MAX_TOKENS = 512  # unless --max-tokens is given
# vLLM's logprobs come before penalties and biases, under which a near-tie would look like a fault.
_UNSET = (
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stream", "stream_options", "n", "best_of", "use_beam_search", "echo"),
    *("prompt_logprobs", "logprob_token_ids", "include_reasoning"),
)
_LOGPROB_FIELDS: dict[str, dict[str, Any]] = {
    CHAT: {"logprobs": True, "top_logprobs": _TOP_LOGPROBS, "return_token_ids": True},
    COMPLETIONS: {"logprobs": _TOP_LOGPROBS, "return_token_ids": True},
    RESPONSES: {"include": ["message.output_text.logprobs"], "top_logprobs": _TOP_LOGPROBS},
    MESSAGES: {},  # This API returns neither token ids nor logprobs.
}


async def answers(
    api: Api, requests: list[Request], concurrency: int, max_tokens: int | None
) -> list[Output | GraftError]:
    limit = asyncio.Semaphore(concurrency)

    async def in_turn(request: Request) -> Output | GraftError:
        async with limit:
            return await load.attempt(_answer(api, request, max_tokens), request.place)

    return await asyncio.gather(*map(in_turn, requests))


async def _answer(api: Api, request: Request, max_tokens: int | None) -> Output:
    most = max_tokens or _MAX_TOKENS
    has_default = request.path == COMPLETIONS and "max_tokens" not in request.body
    fields = dict.fromkeys(_UNSET) | _LOGPROB_FIELDS[request.path] | {"temperature": 0}
    if not has_default:
        fields |= replay.limited(request, min(replay.limit_of(request) or most, most))
    request = load.salted(request.changed(**fields))
    if request.path == MESSAGES:
        return _pieces(await stream.message_text(api, request))
    answer = await api.json(request.path, request.body)
    if request.path == RESPONSES:
        return [token for item in answer["output"] for token in _of_item(item)]
    read = _of_chat if request.path == CHAT else _of_completion
    return [token for choice in answer["choices"] for token in read(choice)]


def _of_completion(choice: dict[str, Any]) -> Output:
    columns = choice["token_ids"], choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    return [Token(*each) for each in zip(*columns, strict=True)]


def _of_chat(choice: dict[str, Any]) -> Output:
    pairs = zip(choice["token_ids"], choice["logprobs"]["content"], strict=True)
    return [Token(id, each["token"], _logprobs(each)) for id, each in pairs]


def _of_item(item: dict[str, Any]) -> Output:
    """Read one item of a Responses answer. Reasoning and tool calls have no logprobs."""
    tokens = []
    call = " ".join(str(item[name]) for name in ("name", "arguments", "input") if item.get(name))
    for part in item.get("content") or [{"text": call}]:
        if logprobs := part.get("logprobs"):
            tokens += [Token(each["token"], each["token"], _logprobs(each)) for each in logprobs]
        else:
            tokens += _pieces(part["text"])
    return tokens


def _pieces(text: str) -> Output:
    """Cut text that has no logprobs into token-sized pieces, so that a report quotes little."""
    return [Token(piece, piece, {}) for piece in re.findall(r"\s?\S{1,4}|\s", text)]


def _logprobs(token: dict[str, Any]) -> dict[str, float]:
    """Return the logprobs by text. Where tokens share a text, the likeliest one counts."""
    return {top["token"]: top["logprob"] for top in reversed(token["top_logprobs"])}
