"""graft's settings. Each is a flag of `graft serve` and a GRAFT_* variable; the flag wins."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from graft.errors import GraftError

MAX_NODES = 255
NODE_SIZES = (0, 1, 3, 7, 15, 31, 63, 127)  # that --nodes auto chooses among, up to its most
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


def _setting(parse: Callable[[str], Any], metavar: str, help: str, needs: str = "") -> Any:
    metadata = {"parse": parse, "metavar": metavar, "help": help, "needs": needs}
    return field(default=None, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"GRAFT_{name.upper()}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means that a setting was not given."""

    drafter: str | None = _setting(str, "MODEL", "the model that drafts tokens")
    depth: int | None = _setting(
        _count, "K", "tokens drafted ahead (default: from the drafter's config)", needs="drafter"
    )
    tree: str | None = _setting(
        _one_of("star", "best-first", "branches"),
        "star|branches|best-first",
        "verify a tree of drafts, not a chain",
    )
    nodes: int | str | None = _setting(
        _or_auto(_count), "N|auto", "nodes in a tree (default: auto, unless --width)", needs="tree"
    )
    max_nodes: int | None = _setting(
        _count, "N", "auto's most (default: 63, or depth times width for a star)", needs="tree"
    )
    width: int | None = _setting(
        _count, "W", "a star's choices at each depth, or the branches (default: 4)", needs="tree"
    )
    scores: str | None = _setting(
        _one_of("tuned", "drafter"),
        "tuned|drafter",
        "what ranks the nodes (default: tuned)",
        needs="tree",
    )
    draft_path: str | None = _setting(
        _one_of("auto", "kernel", "loop"),
        "auto|kernel|loop",
        "how Gemma-4's assistant drafts branches (default: auto, whichever measures faster)",
        needs="tree",
    )
    trunc: float | None = _setting(
        _probability, "TAU", "cut the drafts whose predicted survival is under TAU (for MoE models)"
    )
    live: int | None = _setting(
        _whole(0, MAX_NODES), "N", "keep the first N drafts instead", needs="trunc"
    )
    uncut_every: int | None = _setting(
        _whole(2, 1000),
        "N",
        "leave every Nth step uncut, to learn from (default: 4)",
        needs="trunc",
    )
    trunc_log: str | None = _setting(str, "FILE", "log every step's drafts there", needs="trunc")
    control: str | None = _setting(str, "FILE", "a file that changes settings while serving")
    stable_topk: bool | None = _setting(
        _on_or_off, "", "make sparse attention repeatable (default: on in the image)"
    )

    @classmethod
    def read(
        cls, flags: Mapping[str, object] | None = None, environ: Mapping[str, str] = os.environ
    ) -> "Settings":
        """Parse flags, by setting name, over the environment. A blank value is no value."""
        values = {}
        for setting in fields(cls):
            source, text = flag(setting.name), (flags or {}).get(setting.name)
            if text is None:
                source, text = variable(setting.name), environ.get(variable(setting.name), "")
            if text := str(text).strip():
                values[setting.name] = cls.parse(setting.name, text, source)

        for setting in fields(cls):
            needs = setting.metadata["needs"]
            if needs and setting.name in values and needs not in values:
                raise GraftError(
                    f"{flag(setting.name)} ({variable(setting.name)}) does nothing without "
                    f"{flag(needs)} ({variable(needs)}). Set both or neither."
                )
        return cls(**values)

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
