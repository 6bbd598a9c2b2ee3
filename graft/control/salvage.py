"""Find the good settings in a control file that is refused."""

import contextlib
from typing import Any

from graft.control.parser import entries, override, parse_entry
from graft.errors import GraftError
from graft.settings import Settings


def readable(content: bytes) -> dict[str, Any]:
    """Return the values that are well formed."""
    values = {}
    with contextlib.suppress(GraftError):
        for key, text in entries(content).items():
            with contextlib.suppress(GraftError):
                values[key] = parse_entry(key, text)
    if {"tau", "live"} <= values.keys():  # nothing says which was meant
        del values["tau"], values["live"]
    return values


def usable(boot: Settings, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the server takes together. `max_nodes` wins over a larger `nodes`."""
    kept: dict[str, Any] = {}
    for key in sorted(values, key=lambda key: key == "nodes"):
        if refusal(boot, kept | {key: values[key]}) is None:
            kept[key] = values[key]
    return kept


def refusal(boot: Settings, values: dict[str, Any]) -> str | None:
    try:
        override(boot, values)
    except GraftError as error:
        return str(error)
    return None
