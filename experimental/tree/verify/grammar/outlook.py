"""Reads ahead in a grammar, for the text that it will force: keys, brackets and fixed values.

A tree is built before the CPU knows the last step's tokens, so the grammar cannot write its nodes.
It gives hints instead. A JSON grammar allows any spacing, and so forces little by itself. Reading
ahead therefore takes the usual spacing, and passes over each free value.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

_MOVES = 16
_PUNCTUATION = (": ", ", ", '"', "{", "[", "}", "]")
_VALUES = ("0", "true", "null")
_FREE_TEXT = "~"  # which only a string takes


def stretches(matcher: Any) -> list[str]:
    """The texts between the next free values, for an xgrammar matcher, which is left as it is."""
    texts = [""]
    with contextlib.suppress(UnicodeDecodeError):  # the last token ended inside a character
        for text in _moves(matcher.fork()):
            if text:
                texts[-1] += text
            else:
                texts.append("")
    return [text for text in texts if len(text) > 1]


def _moves(matcher: Any) -> Iterator[str]:
    """A blank stands for a free value."""

    def is_free() -> bool:
        if is_taken := matcher.accept_string(_FREE_TEXT):
            matcher.rollback(1)
        return bool(is_taken)

    for _ in range(_MOVES):
        if (forced := matcher.find_jump_forward_string()) and matcher.accept_string(forced):
            yield forced
        elif is_free():
            if not matcher.accept_string('"') or is_free():
                return
            yield from ("", '"')
        elif mark := next(filter(matcher.accept_string, _PUNCTUATION), None):
            yield mark
        elif any(map(matcher.accept_string, _VALUES)):
            yield ""
        else:
            return
