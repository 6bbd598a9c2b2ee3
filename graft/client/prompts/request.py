"""A request is a body for one of vLLM's endpoints."""

from typing import Any, NamedTuple

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"  # Anthropic's API
PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", RESPONSES: "input", MESSAGES: "messages"}

Prompt = str | list[dict[str, Any]]  # a text to continue, or a chat's messages


class Request(NamedTuple):
    path: str
    body: dict[str, Any]
    place: str = ""  # the file and the line
    number: int = 0  # This counts from 1, across all the files.

    @classmethod
    def of(cls, prompt: Prompt, fields: dict[str, Any] | None = None) -> "Request":
        path = COMPLETIONS if isinstance(prompt, str) else CHAT
        return cls(path, (fields or {}) | {PROMPT_FIELDS[path]: prompt})

    def changed(self, **fields: Any) -> "Request":
        """Return a copy with these fields set. None removes a field."""
        kept = {name: value for name, value in self.body.items() if name not in fields}
        given = {name: value for name, value in fields.items() if value is not None}
        return self._replace(body=kept | given)
