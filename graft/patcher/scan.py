"""Writes the record of what graft uses of vLLM, from the source of both."""

import argparse
import gc
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.drift import GONE, find_drift
from graft.patcher.fingerprint import digest, fingerprint
from graft.patcher.inference import Inference, classes
from graft.patcher.package import Package
from graft.patcher.patch import Patch, shipped_patches
from graft.patcher.record import COMMAND, RECORD, Record, Use, UsedFile, format_record, read_record
from graft.patcher.scopes import scopes_in
from graft.patcher.sources import Sources, Symbol
from graft.patcher.uses import User

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Scan:
    sources: Sources
    users: dict[str, User]  # by the path from the repository's root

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
        record: Record = {}
        for symbol, files in users.items():
            scope, path = symbol.scope, symbol.scope.path_to(symbol.name)
            if scope.file in self.sources.texts and (found := fingerprint(scope.module, path)):
                file = scope.file.removeprefix("vllm/")
                if file not in record:
                    record[file] = UsedFile(digest(self.sources.texts[scope.file]), {})
                body = found.body() if symbol in replaced else None
                record[file].names[path] = Use(found.signature, sorted(files), body)
        return record


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would spend half of the time on syntax trees, none of which is garbage."""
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
    users = {file: User(inference) for file in modules}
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
        users[f"patches/{name}.py"] = user = User(inference)
        user.read_patch(patch)
    reached = classes({symbol.scope for user in users.values() for symbol in user.used})
    for user in users.values():
        user.guess_untyped(reached | inference.subclasses.keys())
    return Scan(sources, users)


def rewrite(path: Path, found: Scan, accept: bool) -> Record:
    """Refuses to record a vLLM that differs from the recorded one, unless told to accept it."""
    record = found.record()
    drift = find_drift(found.sources.package, read_record(path)) if path.exists() else []
    # A scan alone would take our override of a method that is gone for a new method of our own.
    left_behind = [
        f"{each}\n  Mend {user}. If it means something else by that name, delete the name's line "
        f"from {path.name}."
        for each in drift
        for user in each.users
        if each.change == GONE and _still_uses(found, user, each.path.rpartition(".")[2])
    ]
    if problems := found.missing() + left_behind:
        raise GraftError("\n\n".join(problems))
    if drift and not accept:
        advice = f"Bring each user in line with vLLM. Then run `{COMMAND} --accept`."
        raise GraftError("\n\n".join([*map(str, drift), advice]))
    path.write_text(format_record(record))
    return record


def _still_uses(found: Scan, file: str, name: str) -> bool:
    """Whether our file has the name, and it leads nowhere in vLLM."""
    if file not in found.sources.ours or any(name == each.name for each in found.users[file].used):
        return False
    text = found.sources.texts[found.sources.ours[file].file]
    return re.search(rf"\b{re.escape(name)}\b", text) is not None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--accept", action="store_true", help="record what has changed in vLLM")
    parser.add_argument(
        "--root", type=Path, metavar="VLLM_PACKAGE_DIR", help="default: the installed vLLM"
    )
    args = parser.parse_args(argv)
    try:
        found = scan(REPOSITORY, Package.find(args.root), shipped_patches())
        record = rewrite(RECORD, found, args.accept)
    except (GraftError, OSError) as error:
        print(f"The record was left as it is.\n\n{error}", file=sys.stderr)
        return 1
    uses = [use for used in record.values() for use in used.names.values()]
    bodies = sum(use.body is not None for use in uses)
    print(f"Recorded {len(uses)} names in {len(record)} of vLLM's files, {bodies} with their body.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
