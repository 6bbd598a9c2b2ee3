"""Show each finding with vLLM's own diff, from the recorded vLLM and a new one."""

import argparse
import ast
import difflib
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.drift import find_drift
from graft.patcher.findings import Change, Drift, tally
from graft.patcher.fingerprint import fingerprint
from graft.patcher.package import Package, encode, printable
from graft.patcher.record import Record, UsedFile, read_record
from graft.patcher.scopes import Definition, Scope
from graft.patcher.surroundings import lines_of, surroundings

COMMAND = "python -m graft.patcher.review"
_CONTEXT = 2  # unchanged lines on each side of a change


class _File:
    """This is one side of a diff. A file that is missing or does not compile has no names."""

    def __init__(self, package: Package, file: str) -> None:
        self.file = file
        self.text = package.original(file)
        self.lines = dict(enumerate(self.text.replace("\r\n", "\n").split("\n"), 1))

    @cached_property
    def module(self) -> Scope:
        try:
            return Scope(ast.parse(encode(self.text)), f"vllm/{self.file}")
        except (SyntaxError, ValueError):
            return Scope(ast.Module([], []), f"vllm/{self.file}")

    def lines_of(self, drift: Drift, used: UsedFile) -> list[int]:
        """Return the numbers of the lines that the finding is about."""
        if drift.is_of_a_patch:
            anchor = used.anchors[drift.path]
            place = lines_of(anchor.text, self.text)
            return surroundings(self.module, place, anchor.reads).lines if place else []
        use, found = used.names[drift.path], fingerprint(self.module, drift.path)
        if found is None:
            return []
        if drift.change in (Change.METHODS, Change.STAND_IN_METHODS):
            return _spans(found.methods_beyond(use.methods), is_whole=True)
        if drift.change == Change.DEFAULT:
            return _spans(filter(None, [found.nodes[0], found.value]), is_whole=False)
        return _spans(found.nodes, is_whole=bool(use.body) and drift.change != Change.GONE)


def _spans(nodes: Iterable[ast.AST], is_whole: bool) -> list[int]:
    """Return the nodes' lines. Unless `is_whole`, a compound statement has only its header."""
    lines: set[int] = set()
    for node in nodes:
        first = getattr(node, "lineno", 1)
        stop = getattr(node, "end_lineno", 0) + 1
        if not is_whole and (body := getattr(node, "body", None)):
            stop = max(first + 1, body[0].lineno)
        if isinstance(node, Definition) and node.decorator_list:
            first = node.decorator_list[0].lineno
        lines.update(range(first, stop))
    return sorted(lines)


def _diff(drift: Drift, used: UsedFile, old: _File, new: _File) -> Iterator[str]:
    focus = old.lines_of(drift, used), new.lines_of(drift, used)
    # A statement can leave an anchor's surroundings unchanged, so whole files are compared.
    before, after = ([*old.lines], [*new.lines]) if drift.is_of_a_patch else focus
    texts = [old.lines[each] for each in before], [new.lines[each] for each in after]
    for hunk in difflib.SequenceMatcher(None, *texts).get_grouped_opcodes(_CONTEXT):
        parts = [(tag, before[i:j], after[k:m]) for tag, i, j, k, m in hunk]
        if any(
            tag != "equal" and (_overlap(removed, focus[0]) or _overlap(added, focus[1]))
            for tag, removed, added in parts
        ):
            yield from _hunk(parts, old, new)


def _overlap(lines: Iterable[int], focus: Collection[int]) -> bool:
    return any(line in focus for line in lines)


def _hunk(parts: list[tuple[str, list[int], list[int]]], old: _File, new: _File) -> Iterator[str]:
    """Each line has its number in the new file, or if it was removed, in the old one."""
    _, removed, added = next(part for part in parts if part[0] != "equal")
    yield f"@@ vllm/{new.file}:{(added or removed)[0]}"
    for tag, removed, added in parts:
        if tag != "equal":
            yield from (f"-{line:>5} {old.lines[line]}" for line in removed)
        yield from (f"{' +'[tag != 'equal']}{line:>5} {new.lines[line]}" for line in added)


def review(old: Package, new: Package, record: Record) -> int:
    """Print the findings, and return their number."""
    found = find_drift(new, record)
    changed = {each.file for each in found}
    sides = {file: (_File(old, file), _File(new, file)) for file in changed}
    print(f"From vLLM {old.version()} to {new.version()}, the most dangerous first.\n")
    for number, drift in enumerate(found, 1):
        diff = _diff(drift, record[drift.file], *sides[drift.file])
        print(printable("\n".join([f"{number}. {drift}", *map(str.rstrip, diff)])), end="\n\n")
    print(tally(found), flush=True)
    return len(found)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD", help="the recorded vLLM's package folder")
    parser.add_argument(
        "new", type=Path, metavar="NEW", nargs="?", help="default: the installed one"
    )
    args = parser.parse_args(argv)
    try:
        return 1 if review(Package.find(args.old), Package.find(args.new), read_record()) else 0
    except (GraftError, OSError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
