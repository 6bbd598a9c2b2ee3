"""Find the statements of vLLM that decide what a patch's inserted lines see."""

import ast
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from graft.patcher.fingerprint import hash_of
from graft.patcher.patch import matches
from graft.patcher.scopes import Definition, Scope, scope_at

_NEIGHBOURS = 3  # statements on each side of an anchor
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


class _Statement(NamedTuple):
    """This is a simple statement, or the header of a compound one."""

    blocks: tuple[str, ...]  # the enclosing blocks, from the outermost
    parts: list[object]
    lines: range
    last_line: int  # This includes the statements under it.

    def assigns(self, names: Collection[str]) -> bool:
        nodes = (
            node for part in self.parts if isinstance(part, ast.AST) for node in ast.walk(part)
        )
        stored = (each for each in nodes if isinstance(each, ast.Name))
        return any(each.id in names and isinstance(each.ctx, ast.Store) for each in stored)


class Surroundings(NamedTuple):
    hash: str
    lines: list[int]


def lines_of(anchor: str, text: str) -> range | None:
    """Return the anchor's lines in the text, if it matches exactly once."""
    if len(found := matches(anchor, text)) != 1:
        return None
    first = text.count("\n", 0, found[0].start()) + 1
    return range(first, first + anchor.count("\n"))


def surroundings(module: Scope, anchor: range, reads: Collection[str]) -> Surroundings:
    """Hash the anchor's neighbours, its enclosing conditions, and earlier assignments to `reads`.

    All of them lie in the anchor's own function or class. Comments and layout do not count.
    """
    statements = [*_statements(scope_at(module, anchor.start).node)]
    before = [each for each in statements if each.lines.stop <= anchor.start]
    after = [each for each in statements if each.lines.start >= anchor.stop]
    found = [
        *(
            each
            for each in before[:-_NEIGHBOURS]
            if each.last_line >= anchor.start or each.assigns(reads)
        ),
        *before[-_NEIGHBOURS:],
        *statements[len(before) : len(statements) - len(after) + _NEIGHBOURS],
    ]
    lines = {*anchor, *(line for each in found for line in each.lines)}
    return Surroundings(hash_of([[*each.blocks, *each.parts] for each in found]), sorted(lines))


def _statements(owner: ast.AST, outer: tuple[str, ...] = ()) -> Iterator[_Statement]:
    for block in _BLOCKS:
        for node in getattr(owner, block, ()):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue
            parts: list[object] = [type(node).__name__]
            for name, value in ast.iter_fields(node):
                if name not in (*_BLOCKS, "annotation", "returns", "type_params"):
                    parts += value if isinstance(value, list) else [value]
            placed: list[Any] = [each for each in ast.walk(node) if hasattr(each, "lineno")]
            first, last = placed[0].lineno, max(each.end_lineno for each in placed)
            stop = max(first + 1, node.body[0].lineno) if hasattr(node, "body") else last + 1
            yield _Statement((*outer, block), parts, range(first, stop), last)
            if not isinstance(node, Definition):
                yield from _statements(node, (*outer, block))
