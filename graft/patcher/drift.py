"""Compares the record of what graft uses with a vLLM, without importing it."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graft.patcher.fingerprint import MODULE, digest, fingerprint
from graft.patcher.package import Package, encode
from graft.patcher.patch import unpatched
from graft.patcher.record import Record, Use
from graft.patcher.scopes import Scope, module_name

GONE = "is gone"


class Drift(NamedTuple):
    file: str
    path: str
    change: str
    users: list[str]
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        symbol = f"{module_name(f'vllm/{self.file}')}.{self.path}".removesuffix(f".{MODULE}")
        lines = [f"{symbol} {self.change}.", *self.details, f"used by: {', '.join(self.users)}"]
        return "\n  ".join(lines)


def find_drift(package: Package, record: Record) -> list[Drift]:
    found: list[Drift] = []
    for file, used in record.items():
        if not package.has(file):
            found += _whole_file(file, used.names, GONE)
        elif digest(text := unpatched(package.read(file))) != used.digest:
            try:
                found += compare(file, ast.parse(encode(text)), used.names)
            except (SyntaxError, ValueError) as error:
                found += _whole_file(file, used.names, f"does not compile: {error}")
    return found


def compare(file: str, tree: ast.Module, names: Mapping[str, Use]) -> Iterator[Drift]:
    module = Scope(tree, f"vllm/{file}")
    for path, use in names.items():
        now = fingerprint(module, path)
        if now is None:
            yield Drift(file, path, GONE, use.users)
        elif now.signature != use.signature:
            details = (f"was: {use.signature}", f"now: {now.signature}")
            yield Drift(file, path, "has another signature", use.users, details)
        elif use.body and now.body() != use.body:
            yield Drift(file, path, "has another body, which graft replaces or mirrors", use.users)


def _whole_file(file: str, names: Mapping[str, Use], change: str) -> list[Drift]:
    return [Drift(file, path, change, use.users) for path, use in names.items()]
