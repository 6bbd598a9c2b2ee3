"""A finding is one way in which a vLLM differs from the record. This module words them."""

import difflib
import re
from collections import Counter
from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from graft.patcher.fingerprint import MODULE
from graft.patcher.scopes import module_name

_LONGEST_SHOWN = 240  # A longer signature is shown only as a difference.


class Change(Enum):
    """The most dangerous changes come first. The first four may pass every test and the boot."""

    REBUILT_FIELDS = "has other fields, and graft builds one from another"
    DEFAULT = "has another default"
    SURROUNDINGS = "has other code around its anchor"
    STAND_IN_METHODS = "has new methods, and graft stands in for it"
    ANCHOR = "has lost its anchor"
    BROKEN = "does not compile"
    GONE = "is gone"
    SIGNATURE = "has another signature"
    BODY = "has another body, which graft replaces or mirrors"
    METHODS = "has new methods, which graft inherits"
    FIELDS = "has other fields, and graft constructs or copies it"


class Drift(NamedTuple):
    file: str
    path: str  # the dotted path from the module, or a patch's name
    change: Change
    users: list[str]
    details: tuple[str, ...] = ()
    line: int | None = None  # in the unpatched file

    @property
    def is_of_a_patch(self) -> bool:
        return self.change in (Change.SURROUNDINGS, Change.ANCHOR)

    @property
    def name(self) -> str:
        """`--accept` takes this name."""
        if self.is_of_a_patch:
            return f"patches.{self.path}"
        path = self.path
        if self.change in (Change.REBUILT_FIELDS, Change.FIELDS):
            path = path.removesuffix(".__init__")
        return f"{module_name(f'vllm/{self.file}')}.{path}".removesuffix(f".{MODULE}")

    def __str__(self) -> str:
        place = [f"at: vllm/{self.file}:{self.line}"] if self.line else []
        lines = [f"{self.name} {self.change.value}.", *self.details, *place]
        return "\n  ".join([*lines, f"used by: {', '.join(self.users)}"])


def by_danger(drift: Drift) -> tuple[int, str]:
    return [*Change].index(drift.change), drift.name


def tally(found: Collection[Drift]) -> str:
    counts = Counter(each.change for each in sorted(found, key=by_danger))
    lines = (f"{count:>4}  {change.value}" for change, count in counts.items())
    return "\n".join([*lines, f"Findings: {len(found)}"])


def compare_signatures(old: str, new: str) -> tuple[str, ...]:
    """Show both signatures, or only their difference if they are long or are lists of fields."""
    if max(len(old), len(new)) <= _LONGEST_SHOWN and not old.startswith("fields("):
        return f"was: {old}", f"now: {new}"
    before, after = (re.findall(r"[^(), ][^(),]*", each) for each in (old, new))
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    in_place = {word for start, _, size in blocks for word in before[start : start + size]}
    changes = {
        "added": [word for word in after if word not in before],
        "removed": [word for word in before if word not in after],
        "moved": [word for word in after if word in before and word not in in_place],
    }
    return tuple(f"{verb}: {', '.join(words)}" for verb, words in changes.items() if words)
