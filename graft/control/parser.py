"""Parse a control file. docs/reference/control.md has the format."""

import dataclasses
import re
from typing import Any

import yaml

from graft.control.quoting import QuotingError
from graft.errors import GraftError
from graft.settings import CHAIN, DEFAULT_UNCUT_EVERY, NODE_SIZES, SETTINGS, Settings

MAX_BYTES = 4096
_CUTTING = {"tau": "trunc", "live": "live", "uncut_every": "uncut_every"}
_SIZING = ("nodes", "max_nodes")
_SETTING_OF = _CUTTING | {key: key for key in _SIZING}


def parse(content: bytes) -> dict[str, Any]:
    """Return the file's values, by its own keys. `off` reads as tau 0, which cuts nothing."""
    values = {key: parse_entry(key, text) for key, text in entries(content).items()}
    if not values:
        raise GraftError("It is empty. To restore the boot settings, delete it.")
    if {"tau", "live"} <= values.keys():
        raise GraftError("It has both tau and live, and only one can decide the cut.")
    return values


def entries(content: bytes) -> dict[str, object]:
    """Return the file's keys, each with its unchecked text."""
    if len(content) > MAX_BYTES:
        raise GraftError(f"It is over the limit of {MAX_BYTES} bytes.")
    try:
        # This loader leaves every value a string, and builds no objects.
        document = yaml.load(_as_yaml(content.decode("utf-8-sig").lower()), Loader=yaml.BaseLoader)
    except UnicodeDecodeError:
        raise GraftError("It is not UTF-8 text.") from None
    except (yaml.YAMLError, RecursionError) as error:
        detail = " ".join(str(error).split())[:200]
        raise QuotingError(
            f"It is not valid YAML: {detail}", cause="It is not valid YAML."
        ) from None
    if not isinstance(document, dict | None):
        raise GraftError("It must hold lines such as `tau: 0.3`.")
    return {key.replace("-", "_"): text for key, text in (document or {}).items()}


def parse_entry(key: str, text: object) -> Any:
    if key not in _SETTING_OF:
        fault = f"is not one of {', '.join(_SETTING_OF)}, off, chain."
        raise QuotingError(f"{key[:40]!r} {fault}", cause=f"A key {fault}")
    if not isinstance(text, str):
        raise GraftError(f"{key} must have a single value.")
    if key in _SIZING and text == "0":  # The flags refuse 0, but a running server takes it.
        return 0
    if (key, text) == ("nodes", CHAIN):
        return CHAIN
    try:
        return Settings.parse(_SETTING_OF[key], "0" if (key, text) == ("tau", "off") else text, key)
    except GraftError as error:
        expected = SETTINGS[_SETTING_OF[key]].expected
        raise QuotingError(str(error), cause=f"{key} must be {expected}.") from None


def override(boot: Settings, values: dict[str, Any]) -> Settings:
    _check_sizing(boot, values)
    if values.keys() & _CUTTING and boot.trunc is None:
        if values.get("tau") == 0 and boot.max_nodes is not None:
            raise GraftError(
                "Truncation is not on, and `off` only stops that. "
                "To stop the trees, run `graft ctl nodes 0`."
            )
        raise GraftError("Truncation is not on. Start the server with --trunc; 0 cuts nothing.")
    changes = {_SETTING_OF[key]: value for key, value in values.items()}
    return dataclasses.replace(boot, **({"live": None} if "tau" in values else {}) | changes)


def values_of(settings: Settings) -> dict[str, Any]:
    """Return what a control file would hold to give these settings."""
    if settings.max_nodes is None:
        return _cut_of(settings)
    return _cut_of(settings) | {"nodes": settings.nodes, "max_nodes": settings.max_nodes}


def settings_of(values: dict[str, Any]) -> Settings:
    """Invert `values_of`, as far as `override` needs."""
    changes = {_SETTING_OF[key]: value for key, value in values.items() if key in _SETTING_OF}
    return dataclasses.replace(Settings(trunc=0.0 if "live" in values else None), **changes)


def _check_sizing(boot: Settings, values: dict[str, Any]) -> None:
    if not values.keys() & _SIZING:
        return
    if boot.max_nodes is None:
        raise GraftError("The nodes are fixed. Start the server with --tree and --nodes auto.")
    most: Any = values.get("max_nodes", boot.max_nodes)
    if most > boot.max_nodes:
        raise GraftError(f"max_nodes is at most {boot.max_nodes}, unless --max-nodes raises it.")
    sizes = sorted(size for size in {*NODE_SIZES, boot.max_nodes} if size <= most)
    if values.get("nodes", "auto") not in ["auto", CHAIN, *sizes]:
        raise GraftError(f"nodes must be auto or one of {', '.join(map(str, sizes))}.")


def _cut_of(settings: Settings) -> dict[str, Any]:
    if settings.trunc is None:
        return {}
    if settings.live is not None:
        return {"live": settings.live}
    return {"tau": settings.trunc, "uncut_every": settings.uncut_every or DEFAULT_UNCUT_EVERY}


def _as_yaml(text: str) -> str:
    """Rewrite the short forms: `off`, `chain`, and `tau 0.3` with a space, = or : in between."""
    text = re.sub(r"[^\S\r\n]", " ", text)  # YAML takes no tab or no-break space for a space
    text = re.sub(r"(?m)^ *off\b", "tau off", text)
    text = re.sub(r"(?m)^ *chain\b", "nodes chain", text)
    return re.sub(r"(?m)^ *([a-z][\w-]*)([ :=]+|\r?$)", r"\1: ", text)
