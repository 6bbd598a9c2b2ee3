"""Read files of requests or of prompts, and the built-in sets beside this module."""

from graft.client.prompts import anthropic
from graft.client.prompts.reader import BUILT_IN, Reader, path_of
from graft.client.prompts.records import MAX_BYTES
from graft.client.prompts.request import CHAT, MESSAGES, Prompt
from graft.errors import GraftError

__all__ = ["BUILT_IN", "MAX_BYTES", "Prompt", "load"]


def load(source: str) -> list[Prompt]:
    """Return all the texts and chats of a small file, without their requests' other fields."""
    if path_of(source).stat().st_size > MAX_BYTES:
        raise GraftError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB.")
    found = []
    for place, request in Reader().requests(source):
        if request.path == CHAT:
            found.append(request.body["messages"])
        elif request.path == MESSAGES:
            found.append(anthropic.as_chat(request.body).body["messages"])
        elif isinstance(request.body.get("prompt"), str):
            found.append(request.body["prompt"])
        else:
            raise GraftError(f'{place} must be a text, or have one "prompt", or "messages".')
    return found
