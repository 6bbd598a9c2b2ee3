"""graft's settings. Each is a flag of `graft serve` and a GRAFT_* variable; the flag wins.

Those of an experiment come from its manifest.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from graft.errors import GraftError
from graft.manifests import manifests, require_relations

MAX_NODES = 255
NODE_SIZES = (0, 1, 3, 7, 15, 31, 63, 127)  # that --nodes auto chooses among, up to its most
CHAIN = "chain"  # in place of a number of nodes, in the control file alone
DEFAULT_UNCUT_EVERY = 4


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


_count = _whole(1, MAX_NODES)


def _or_auto(parse: Callable[[str], int]) -> Callable[[str], int | str]:
    def parse_or_auto(text: str) -> int | str:
        try:
            return "auto" if text.lower() == "auto" else parse(text)
        except ValueError as expected:
            raise ValueError(f"{expected}, or auto") from None

    return parse_or_auto


def _probability(text: str) -> float:
    # Stricter than float(), which would take a half-written "0.".
    if not (re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text, re.IGNORECASE) and float(text) <= 1):
        raise ValueError("a number from 0 to 1")
    return float(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return text.lower()

    return parse


def _on_or_off(text: str) -> bool:
    if text.lower() not in ("1", "true", "on", "0", "false", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "on")


def _setting(
    parse: Callable[[str], Any], metavar: str, help: str, needs: str = "", replaces: str = ""
) -> Any:
    relations = {"needs": needs, "replaces": replaces}
    return field(
        default=None, metadata={"parse": parse, "metavar": metavar, "help": help} | relations
    )


def _declared(
    help: str,
    metavar: str = "",
    choices: Sequence[str] = (),
    whole: Sequence[int] = (),
    probability: bool = False,
    auto: bool = False,
    **relations: str,
) -> Any:
    """Takes the keys of one setting in a manifest."""
    parse: Callable[[str], Any] = str if metavar else _on_or_off
    if choices:
        parse, metavar = _one_of(*choices), metavar or "|".join(choices)
    elif whole or probability:
        parse, metavar = _whole(*whole) if whole else _probability, metavar or "N"
    return _setting(_or_auto(parse) if auto else parse, metavar, help, **relations)


_OfExperiments: Any = make_dataclass(
    "_OfExperiments",
    [
        (name, Any, _declared(**keys))
        for manifest in manifests().values()
        for name, keys in manifest.settings.items()
    ],
    frozen=True,
    kw_only=True,
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"GRAFT_{name.upper()}"


@dataclass(frozen=True, kw_only=True)
class Settings(_OfExperiments):
    """None means that a setting was not given."""

    drafter: str | None = _setting(str, "MODEL", "the model that drafts tokens")
    depth: int | None = _setting(
        _count, "K", "tokens drafted ahead (default: from the drafter's config)", needs="drafter"
    )
    control: str | None = _setting(str, "FILE", "a file that changes settings while serving")
    stable_topk: bool | None = _setting(
        _on_or_off, "", "make sparse attention repeatable (default: on in the image)"
    )

    @classmethod
    def read(
        cls,
        flags: Mapping[str, object] | None = None,
        environ: Mapping[str, str] = os.environ,
        defaults: Mapping[str, str] | None = None,
    ) -> "Settings":
        """Parse flags, by setting name, over the environment, over default variables.

        A blank value is no value.
        """
        values: dict[str, Any] = {}
        given = {name: text for name, text in (flags or {}).items() if text is not None}
        by_flag, overruled = {flag(name): text for name, text in given.items()}, set(given)
        for texts, spelled in ((by_flag, flag), (environ, variable), (defaults or {}, variable)):
            layer = {
                name: cls.parse(name, text, spelled(name))
                for name in cls.__dataclass_fields__
                if (spelled is flag or name not in overruled)
                and (text := str(texts.get(spelled(name), "")).strip())
            }
            values = cls._layered(values, layer, spelled)
            overruled |= set(layer)

        for setting in fields(cls):
            needs = setting.metadata["needs"]
            if needs and setting.name in values and needs not in values:
                raise GraftError(
                    f"{flag(setting.name)} ({variable(setting.name)}) does nothing without "
                    f"{flag(needs)} ({variable(needs)}). Set both or neither."
                )
        return cls(**values)

    @classmethod
    def _layered(
        cls, upper: dict[str, Any], lower: dict[str, Any], spelled: Callable[[str], str]
    ) -> dict[str, Any]:
        """Of a setting and the one that replaces it, the upper wins. In one layer they conflict."""
        values = lower | upper
        for setting in fields(cls):
            name, other = setting.name, setting.metadata["replaces"]
            if name in values and values.get(other):
                if name in upper:
                    values[other] = cls.parse(other, "0", other)
                elif other in upper:
                    del values[name]
                else:
                    raise GraftError(
                        f"{spelled(name)} would leave {spelled(other)} {values[other]} unused. "
                        f"Set {spelled(other)} to 0, or leave out {spelled(name)}."
                    )
        return values

    @classmethod
    def parse(cls, name: str, text: str, source: str) -> Any:
        """One setting's value. An error calls it `source`."""
        try:
            return cls.__dataclass_fields__[name].metadata["parse"](text)
        except ValueError as expected:
            raise GraftError(f"{source} must be {expected}, not {text[:40]!r}.") from None

    def given(self) -> dict[str, Any]:
        """The settings that have a value, without those that are switched off."""
        values = vars(self).items()
        return {name: value for name, value in values if value is not None and value is not False}


require_relations(Settings.__dataclass_fields__)
