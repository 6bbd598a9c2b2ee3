"""Reads a file of prompts, or one of the built-in sets beside this module."""

import json
from pathlib import Path
from typing import Any

from graft.errors import GraftError

BUILT_IN = ("chat", "edit")
MAX_BYTES = 64 << 20

Prompt = str | list[dict[str, Any]]  # a text to continue, or a chat's messages


def load(source: str) -> list[Prompt]:
    """.json holds a list, .jsonl a prompt on each line, and any other file a text on each line."""
    path = Path(__file__).with_name(f"{source}.jsonl") if source in BUILT_IN else Path(source)
    if path.stat().st_size > MAX_BYTES:
        raise GraftError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GraftError(f"{source} is not UTF-8 text.") from None

    lines = {f"line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if path.suffix.lower() == ".json":
        if not isinstance(items := _decode(text, source), list):
            raise GraftError(f"{source} must hold a list. For a prompt on each line, use .jsonl.")
        prompts = [_prompt(item, f"{source}, item {n}") for n, item in enumerate(items, 1)]
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        places = {f"{source}, {where}": line for where, line in lines.items()}
        prompts = [_prompt(_decode(line, where), where) for where, line in places.items()]
    else:
        prompts = list(lines.values())
    if not prompts:
        raise GraftError(f"{source} holds no prompt.")
    return prompts


def _decode(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraftError(f"{where} is not JSON: {error}") from None


def _prompt(item: Any, where: str) -> Prompt:
    if isinstance(item, dict):
        fields = {key.strip().lower(): value for key, value in item.items()}
        item = fields.get("messages") or fields.get("prompt")
    if isinstance(item, str) and item:
        return item
    if isinstance(item, list) and item and all(isinstance(m, dict) and "role" in m for m in item):
        return [message | {"role": str(message["role"]).strip().lower()} for message in item]
    raise GraftError(f'{where} must be a text, or have a "prompt", or "messages" with roles.')
