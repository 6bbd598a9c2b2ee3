"""Work out what all of graft's files and patches use of vLLM, from the source of both."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from graft.patcher.fingerprint import digest, fingerprint
from graft.patcher.inference import Inference, classes
from graft.patcher.package import Package
from graft.patcher.patch import Patch
from graft.patcher.record import EXTENDS, REBUILDS, STANDS_IN, Record, Use, UsedFile
from graft.patcher.scopes import scopes_in
from graft.patcher.sources import Sources, Symbol
from graft.patcher.uses import UseFinder


@dataclass
class Scan:
    sources: Sources
    users: dict[str, UseFinder]  # by the path from the repository's root

    def missing(self) -> list[str]:
        return [
            f"{file} uses {name}, which cannot be found."
            for file, user in self.users.items()
            for name in sorted(user.missing)
        ]

    def record(self) -> Record:
        users: dict[Symbol, set[str]] = {}
        for file, user in self.users.items():
            for symbol in user.used:
                users.setdefault(symbol, set()).add(file)
        replaced = set().union(*(user.replaced for user in self.users.values()))
        roles = set().union(*(user.roles for user in self.users.values()))
        record: Record = {}

        def entry(file: str) -> UsedFile:
            if (inside := file.removeprefix("vllm/")) not in record:
                record[inside] = UsedFile(digest(self.sources.texts[file]))
            return record[inside]

        for symbol, files in users.items():
            scope, path = symbol.scope, symbol.scope.path_to(symbol.name)
            if scope.file in self.sources.texts and (found := fingerprint(scope.module, path)):
                body = found.body() if symbol in replaced else None
                held = (each for each in (STANDS_IN, EXTENDS, REBUILDS) if (symbol, each) in roles)
                role = next(held, None)
                methods = sorted({each.name for each in found.methods_beyond(()) if role})
                entry(scope.file).names[path] = Use(
                    found.signature, sorted(files), body, found.default, role, methods
                )
        for script, user in self.users.items():
            if user.anchor:
                file, anchor = user.anchor
                entry(file).anchors[Path(script).stem] = anchor
        return record


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend half of the time on live syntax trees."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def scan(repository: Path, package: Package, patches: Mapping[str, Patch]) -> Scan:
    sources = Sources(repository, package)
    inference = Inference(sources)
    # The patcher reads vLLM only as text.
    modules = {file: each for file, each in sources.ours.items() if "graft/patcher/" not in file}
    users = {file: UseFinder(inference) for file in modules}
    for file, module in modules.items():
        users[file].read_names(module)
    named = {
        module: classes(inference.of_symbols(users[file].used)) for file, module in modules.items()
    }
    for module in modules.values():
        for scope in named[module] | classes({*scopes_in(module)}):
            inference.add_class(scope)
    inference.candidates = named
    inference.forget()

    for file, module in modules.items():
        users[file].read_code(module)
    for name, patch in patches.items():
        users[f"patches/{name}.py"] = user = UseFinder(inference)
        user.read_patch(patch)
    reached = classes({symbol.scope for user in users.values() for symbol in user.used})
    for user in users.values():
        user.guess_untyped(reached | inference.subclasses.keys())
    return Scan(sources, users)
