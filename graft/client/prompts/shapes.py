"""Make a request from one record: a text, a body, a batch file's line, or a conversation."""

import json
from collections.abc import Callable
from typing import Any

from graft.client.prompts import anthropic, records
from graft.client.prompts.request import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PROMPT_FIELDS,
    RESPONSES,
    Request,
)
from graft.errors import GraftError

_ENVELOPES = ("body", "request", "request_body", "params")
_CONVERSATION_FIELDS = ("conversations", "conversation")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
}


class Unreplayable(GraftError):
    """The record is valid, but cannot be sent. The message completes "Left out: 3 ..."."""


def request_of(record: Any, place: str, say: Callable[[str], None]) -> Request:
    """Make the record's request, and call `say` if only a part of the record is sent."""
    if isinstance(record, str) and record:
        return Request(COMPLETIONS, {"prompt": record})
    records.require_shallow(record, place)
    if record is None:
        raise Unreplayable("with no prompt")
    if isinstance(record, list) and not _is_chat(record):
        raise _malformed(place)
    fields = _lowered(record) if isinstance(record, dict) else {"prompt": record}
    path = None
    if not any(map(fields.get, PROMPT_FIELDS.values())):
        if key := next((name for name in _CONVERSATION_FIELDS if name in fields), None):
            return Request.of(_conversation(fields[key], fields.get("system"), place))
        if "turns" in fields:
            return Request.of(_questions(fields["turns"], fields.get("system"), place, say))
        if envelope := next((name for name in _ENVELOPES if fields.get(name)), None):
            is_batch = envelope == "params" and "custom_id" in fields  # Anthropic's batch format
            path = MESSAGES if is_batch else _path(fields)
            fields = _unwrapped(fields[envelope], place)
    if fields.get("previous_response_id"):
        raise Unreplayable("that continue a stored response")

    prompt, text = fields.get("prompt"), fields.get("input")
    if given := fields.get("messages") or (_is_chat(prompt) and prompt):
        fields.pop("prompt", None)
        request = _chat(fields | {"messages": _messages(given, place)}, path)
    elif (prompt and isinstance(prompt, str | list)) or fields.get("prompt_embeds"):
        request = Request(COMPLETIONS, fields)
    elif text and isinstance(text, str | list):
        if "instruction" in fields:
            raise GraftError(
                f'{place} has "instruction" and "input", so it is no Responses body. '
                'Join them in a "prompt".'
            )
        is_texts = isinstance(text, list) and not isinstance(text[0], dict)
        if is_texts or fields.keys() & {"encoding_format", "dimensions"}:
            raise Unreplayable("for embeddings")
        request = Request(RESPONSES, fields)
    else:
        raise _malformed(place)
    if path not in (None, request.path):
        raise GraftError(f'{place} is for {path}, and its body has no "{PROMPT_FIELDS[path]}".')
    return request


def _chat(body: dict[str, Any], path: str | None) -> Request:
    """Make a request with `messages`. If the record names no endpoint, its fields choose one."""
    if path in (CHAT, MESSAGES):
        return Request(path, body)
    return Request(MESSAGES, body) if anthropic.is_messages(body) else anthropic.as_chat(body)


def _malformed(place: str) -> GraftError:
    return GraftError(
        f'{place} must be a text, or have a "prompt", "messages" with roles, an "input", '
        '"conversations", "turns", or a "body" with one of those.'
    )


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def _path(envelope: dict[str, Any]) -> str | None:
    url = envelope.get("url") or envelope.get("path")
    if not isinstance(url, str):
        return None
    url = url.partition("?")[0].strip().rstrip("/").lower()
    for path in PROMPT_FIELDS:
        if f"/{url}".endswith(path.removeprefix("/v1")):
            return path
    raise Unreplayable("for other endpoints")


def _unwrapped(body: Any, place: str) -> dict[str, Any]:
    try:
        body = json.loads(body) if isinstance(body, str) else body
    except RecursionError:
        raise GraftError(records.too_deep(place)) from None
    except ValueError:
        raise GraftError(f"{place} has a body that is not JSON.") from None
    if not isinstance(body, dict):
        raise _malformed(place)
    records.require_shallow(body, place)
    return _lowered(body)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt[:1])


def _messages(given: Any, place: str) -> list[dict[str, Any]]:
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        raise _malformed(place)
    messages = [_lowered(each) for each in given]
    for message in messages:
        if "role" not in message:
            raise _malformed(place)
        message["role"] = str(message["role"]).strip().lower()
    return messages


def _questions(
    turns: Any, system: Any, place: str, say: Callable[[str], None]
) -> list[dict[str, Any]]:
    """MT-Bench lists only the user's turns, and each but the first needs the answer before it."""
    if not isinstance(turns, list):
        raise _malformed(place)
    first = _lowered(turns[0]) if _is_chat(turns) else {"content": next(iter(turns), "")}
    if first.keys() & {"role", "from"}:
        return _conversation(turns, system, place)
    if not isinstance(first.get("content"), str):
        raise _malformed(place)
    if not first["content"]:
        raise Unreplayable("with no prompt")
    if turns[1:]:
        say("only the first of a record's turns is sent, since the next needs an answer to it")
    return _conversation([first | {"role": "user"}], system, place)


def _conversation(turns: Any, system: Any, place: str) -> list[dict[str, Any]]:
    """Keep the user's first turn through their last, so that the model writes the last answer."""
    if not (isinstance(turns, list) and all(isinstance(each, dict) for each in turns)):
        raise _malformed(place)
    messages = [{"role": "system", "content": system}] if system else []
    end = 0
    for turn in map(_lowered, turns):
        role = _ROLES.get(str(turn.get("from", turn.get("role"))).strip().lower())
        content = turn.get("value", turn.get("content"))
        if role is None or not isinstance(content, str):
            break  # a tool's turn, which has no agreed form here
        if role != "assistant" or end:
            messages.append({"role": role, "content": content})
        if role == "user":
            end = len(messages)
    if not end:
        raise Unreplayable("with no turn from human or user")
    return messages[:end]
