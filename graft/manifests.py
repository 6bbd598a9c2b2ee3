"""Read what each experiment declares in its manifest.yaml. docs/reference/python.md has the format.

An image keeps the manifests of the experiments that it leaves out, as NAME.yaml. So it knows their
flags, and can say which overlay to add.
"""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from graft.errors import GraftError


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(each) is kind for each in value)


_Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a test
_TEXT: _Rule = ("text", lambda value: isinstance(value, str))
_SWITCH: _Rule = ("true or false", lambda value: isinstance(value, bool))
_KEYS: dict[str, _Rule] = {
    "overlay": _TEXT,
    "needs": ("a list such as [tree]", lambda value: _is_list(value, str)),
    "settings": ("settings by name", lambda value: isinstance(value, dict)),
}
_SETTING_KEYS: dict[str, _Rule] = {
    "help": _TEXT,
    "choices": (
        "a list of words in lower case, with quotes around on, off and numbers",
        lambda value: _is_list(value, str) and all(each == each.lower() for each in value),
    ),
    "whole": (
        "[least, most]",
        lambda value: _is_list(value, int) and len(value) == 2 and value[0] <= value[1],
    ),
    "probability": _SWITCH,
    "auto": _SWITCH,
    "metavar": _TEXT,
    "needs": _TEXT,
    "replaces": _TEXT,
}


@dataclass(frozen=True)
class Manifest:
    overlay: str = ""  # the compose file that mounts the experiment
    needs: list[str] = field(default_factory=list)  # other experiments, by folder
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)


@functools.cache
def manifests() -> dict[str, Manifest]:
    """Return the manifests by folder name."""
    paths: dict[str, Path] = {}
    for entry in importlib.import_module("graft.experimental").__path__:
        folder = Path(entry)
        paths |= {path.stem: path for path in folder.glob("*.yaml")}
        paths |= {path.parent.name: path for path in folder.glob("*/manifest.yaml")}
    found = [(name, _read(path)) for name, path in paths.items()]
    # This order is that of the flags in --help.
    return dict(sorted(found, key=lambda each: (len(each[1].needs), list(each[1].settings))))


def require_relations(known: Collection[str]) -> None:
    """Refuse a manifest whose setting needs or replaces a setting that is not `known`."""
    for folder, manifest in manifests().items():
        for name, keys in manifest.settings.items():
            for relation in ("needs", "replaces"):
                if (other := keys.get(relation)) and other not in known:
                    raise GraftError(
                        f"In the manifest of {folder}, {name} {relation} {other!r}, which is not a "
                        "setting."
                    )


def _read(path: Path) -> Manifest:
    try:
        with path.open("rb") as file:
            document = yaml.safe_load(file)
    except yaml.YAMLError as error:
        raise GraftError(f"{path} is not YAML: {error}") from None
    values = _checked(document, _KEYS, str(path))
    settings = {}
    for name, keys in values.pop("settings", {}).items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise GraftError(f"{path}: a setting needs a name such as my_window, not {name!r}.")
        settings[name] = _checked(keys, _SETTING_KEYS, f"{path}: {name}")
        if "help" not in settings[name]:
            raise GraftError(f"{path}: {name} has no help.")
    return Manifest(**values, settings=settings)


def _checked(document: object, rules: Mapping[str, _Rule], where: str) -> dict[str, Any]:
    """Check the document against the rules, and return the keys that have a value."""
    if not isinstance(document, dict):
        raise GraftError(f"{where} must hold `key: value` lines, of {', '.join(rules)}.")
    for key, value in document.items():
        if key not in rules:
            raise GraftError(f"{where} has the key {key!r}, and takes only {', '.join(rules)}.")
        expected, holds = rules[key]
        if value is not None and not holds(value):
            raise GraftError(f"{where}: {key} must be {expected}, not {value!r}.")
    return {key: value for key, value in document.items() if value is not None}
