"""Compare the record of what graft uses with a vLLM, without importing it."""

import ast
from collections.abc import Iterator, Mapping
from functools import partial

from graft.patcher.findings import Change, Drift, by_danger, compare_signatures
from graft.patcher.fingerprint import Fingerprint, digest, fingerprint
from graft.patcher.package import Package, encode
from graft.patcher.record import EXTENDS, REBUILDS, STANDS_IN, Anchor, Record, Use, UsedFile
from graft.patcher.scopes import Scope
from graft.patcher.surroundings import lines_of, surroundings

_NEW_METHODS = {EXTENDS: Change.METHODS, STANDS_IN: Change.STAND_IN_METHODS}


def find_drift(package: Package, record: Record) -> list[Drift]:
    """Return the differences, with the most dangerous first."""
    found = (each for file, used in record.items() for each in _in_file(package, file, used))
    return sorted(found, key=by_danger)


def _in_file(package: Package, file: str, used: UsedFile) -> Iterator[Drift]:
    if not package.has(file):
        yield from (Drift(file, path, Change.GONE, use.users) for path, use in used.names.items())
        yield from _compare_anchors(file, ast.Module([], []), "", used.anchors)
    elif digest(text := package.original(file)) != used.digest:
        try:
            tree = ast.parse(encode(text))
        except (SyntaxError, ValueError) as error:
            for path, use in used.names.items():
                yield Drift(file, path, Change.BROKEN, use.users, (str(error),))
        else:
            yield from compare(file, tree, used.names)
            yield from _compare_anchors(file, tree, text, used.anchors)


def compare(file: str, tree: ast.Module, names: Mapping[str, Use]) -> Iterator[Drift]:
    module = Scope(tree, f"vllm/{file}")
    for path, use in names.items():
        if now := fingerprint(module, path):
            for change, details, line in _changes(use, now):
                yield Drift(file, path, change, use.users, details, line)
        else:
            yield Drift(file, path, Change.GONE, use.users)


def _changes(use: Use, now: Fingerprint) -> Iterator[tuple[Change, tuple[str, ...], int | None]]:
    if now.signature != use.signature:
        change = Change.SIGNATURE
        if now.signature.startswith("fields(") and use.signature.startswith("fields("):
            change = Change.REBUILT_FIELDS if use.role == REBUILDS else Change.FIELDS
        yield change, compare_signatures(use.signature, now.signature), now.line
    elif use.body and now.body() != use.body:
        yield Change.BODY, (), now.line
    elif now.default != use.default:
        was, is_now = (each or "no default" for each in (use.default, now.default))
        yield Change.DEFAULT, (f"was: {was}", f"now: {is_now}"), now.line
    if use.role in _NEW_METHODS and (new := now.methods_beyond(use.methods)):
        names = ", ".join(sorted({method.name for method in new}))
        yield _NEW_METHODS[use.role], (f"added: {names}",), new[0].lineno


def _compare_anchors(
    file: str, tree: ast.Module, text: str, anchors: Mapping[str, Anchor]
) -> Iterator[Drift]:
    for name, anchor in anchors.items():
        drift = partial(Drift, file, name, users=[f"patches/{name}.py"])
        if (lines := lines_of(anchor.text, text)) is None:
            yield drift(Change.ANCHOR)
        elif surroundings(Scope(tree, f"vllm/{file}"), lines, anchor.reads).hash != anchor.around:
            yield drift(Change.SURROUNDINGS, line=lines.start)
