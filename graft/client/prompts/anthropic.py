"""Tell a body for Anthropic's Messages API from one for chat completions."""

from collections.abc import Iterator
from typing import Any

from graft.client.prompts.request import CHAT, Request

# These are the features, as `_features` spells them, that only one of the two APIs has.
_MESSAGES_ONLY = {
    *("system", "stop_sequences", "output_config", "anthropic_version"),
    *("thinking.budget_tokens", "thinking=adaptive", "tools.input_schema"),
    *(f"tool_choice={kind}" for kind in ("auto", "any", "tool", "none")),
    *("content=tool_use", "content=tool_result", "content=redacted_thinking"),
    *("content.source", "content.signature"),
}
_CHAT_ONLY = {
    *("max_completion_tokens", "response_format", "structured_outputs", "stream_options"),
    *("stop", "n", "seed", "logprobs", "logit_bias", "reasoning_effort", "min_p", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("tools.function", "tool_calls", "role=tool", "role=developer"),
    *("content=image_url", "content=video_url", "content=audio_url", "content=input_audio"),
}


def is_messages(body: dict[str, Any]) -> bool:
    features = set(_features(body))
    return bool(features & _MESSAGES_ONLY) and not features & _CHAT_ONLY


def as_chat(body: dict[str, Any]) -> Request:
    """Make a chat request. That API ignores a `system` field, so it becomes the first message."""
    if not (system := body.get("system")):
        return Request(CHAT, body)
    messages = [{"role": "system", "content": system}, *body["messages"]]
    return Request(CHAT, body).changed(system=None, messages=messages)


def _features(body: dict[str, Any]) -> Iterator[str]:
    yield from (name for name, value in body.items() if value is not None)
    for name in ("thinking", "tools", "tool_choice"):
        if name in body:
            yield from _of_objects(name, body[name])
    for message in body["messages"]:
        yield f"role={message['role']}"
        if message.get("tool_calls"):
            yield "tool_calls"
        if isinstance(content := message.get("content"), list):
            yield from _of_objects("content", content)


def _of_objects(name: str, value: Any) -> Iterator[str]:
    """Yield NAME=TYPE and each NAME.KEY, for an object or a list of them."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, dict):
            yield f"{name}={each.get('type')}"
            yield from (f"{name}.{key}" for key in each)
