"""This module defines a patch, and what it does to a text.

A patch only inserts whole lines, between two markers. Removing every marked block therefore gives
back the original bytes, with no backup to keep or lose.
"""

import difflib
import importlib
import pkgutil
import re
import textwrap
from dataclasses import dataclass
from typing import Literal

MARKER = "# graft:"
_MARKED_LINE = re.compile(rf"{MARKER}(?:begin|end) (\w+)")
_BLOCK = re.compile(rf"(?ms)^ *{MARKER}begin (\w+)\r?\n.*?^ *{MARKER}end \1\r?\n")
_WORD = re.compile(r"[^\W_]+")
_MAX_COMPARED = 100


@dataclass(frozen=True, kw_only=True)
class Patch:
    file: str  # relative to the vllm package
    anchor: str  # whole lines, which must occur exactly once
    where: Literal["before", "after"]
    insert: str  # written flush left; takes the indentation of the anchor's first line

    def block(self, name: str) -> str:
        """Return the lines that go into the file."""
        lines = f"{MARKER}begin {name}\nfrom graft import hooks as graft_hooks\n"
        lines += f"{self.insert.rstrip()}\n{MARKER}end {name}\n"
        return textwrap.indent(lines, " " * (len(self.anchor) - len(self.anchor.lstrip(" "))))

    def offsets(self, text: str) -> list[int]:
        """Return where the block would go, once for each match of the anchor."""
        found = matches(self.anchor, text)
        return [match.end(1) if self.where == "after" else match.start() for match in found]

    def nearest(self, text: str) -> tuple[int, str]:
        """Return the line number and the text of the passage that is most like the anchor."""
        lines = text.splitlines(keepends=True)
        height = self.anchor.count("\n")
        passages = ["".join(lines[start : start + height]) for start in range(len(lines))] or [""]
        # Comparing letters is slow, so only the passages that share the most words get that far.
        words = set(_WORD.findall(self.anchor))
        likely = sorted(passages, key=lambda each: -len(words.intersection(_WORD.findall(each))))
        best = difflib.get_close_matches(self.anchor, likely[:_MAX_COMPARED], n=1, cutoff=0)[0]
        return passages.index(best) + 1, best


def matches(anchor: str, text: str) -> list[re.Match[str]]:
    """Find the anchor's lines with either line ending. Matches may overlap."""
    lines = r"\r?\n".join(map(re.escape, anchor.split("\n")))
    return [*re.finditer(f"^(?=({lines}))", text, re.MULTILINE)]


def unpatched(text: str) -> str:
    return _BLOCK.sub("", text)


def blocks_in(text: str) -> list[tuple[str, str]]:
    """Return each marked block's name, and its lines with the markers."""
    return [(match[1], match[0].replace("\r\n", "\n")) for match in _BLOCK.finditer(text)]


def names_marked_in(text: str) -> set[str]:
    """Name the patches that have a marker in the text, with or without its partner."""
    return set(_MARKED_LINE.findall(text))


def shipped_patches() -> dict[str, Patch]:
    """Load the scripts in patches/, by name."""
    folder = importlib.import_module("graft.patches")
    names = sorted(module.name for module in pkgutil.iter_modules(folder.__path__))
    return {name: importlib.import_module(f"graft.patches.{name}").PATCH for name in names}


def patches_if_they_load() -> dict[str, Patch]:
    """Load the patches, or none if a script is broken, since that must not block a revert."""
    try:
        return shipped_patches()
    except Exception:
        return {}
