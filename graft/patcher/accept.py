"""Decide which changes of vLLM may enter the record: none, some by name, or all."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.drift import find_drift
from graft.patcher.findings import Change, Drift, tally
from graft.patcher.fingerprint import MODULE
from graft.patcher.record import COMMAND, Record, UsedFile, format_record, read_record
from graft.patcher.usage import Scan


def rewrite(path: Path, found: Scan, accept: bool) -> Record:
    """Write the record. Without `accept`, refuse a vLLM that differs from the recorded one."""
    record = found.record()
    drift = find_drift(found.sources.package, read_record(path)) if path.exists() else []
    if problems := found.missing() + _stale_uses(drift, found, path):
        raise GraftError("\n\n".join(problems))
    if drift and not accept:
        advice = f"Bring each user in line with vLLM. Then run `{COMMAND} --accept [NAME ...]`."
        raise GraftError("\n\n".join([*map(str, drift), advice, tally(drift)]))
    path.write_text(format_record(record))
    return record


def accept_some(path: Path, found: Scan, names: Iterable[str]) -> list[Drift]:
    """Change only these findings' lines of the record, and return the findings that are left."""
    record, derived = read_record(path), found.record()
    drift = find_drift(found.sources.package, record)
    chosen = [each for name in names for each in _named(name, drift)]
    if problems := _stale_uses(chosen, found, path):
        raise GraftError("\n\n".join(problems))
    for each in chosen:
        # With no digest, the file's other names are compared with either vLLM.
        record[each.file] = used = replace(record[each.file], digest="")
        if each.is_of_a_patch:
            used.anchors.pop(each.path, None)
            for file, now in derived.items():  # the patch may have moved to another file
                if each.path in now.anchors:
                    record[file] = replace(record.get(file, UsedFile("")), digest="")
                    record[file].anchors[each.path] = now.anchors[each.path]
        elif use := derived.get(each.file, UsedFile("")).names.get(each.path):
            used.names[each.path] = use
        else:
            used.names.pop(each.path, None)
    path.write_text(format_record(record))
    return [each for each in drift if each not in chosen]


def _named(name: str, drift: list[Drift]) -> list[Drift]:
    """Return the findings of this name. An unambiguous suffix of a dotted name will do."""
    found = [each for each in drift if f".{each.name}".endswith(f".{name}")]
    if not found:
        raise GraftError(f"No finding is named {name}. `graft patch --check` lists them.")
    if len(names := sorted({each.name for each in found})) > 1:
        raise GraftError("\n  ".join([f"{name} could be any of these. Name one:", *names]))
    return found


def _stale_uses(drift: Iterable[Drift], found: Scan, path: Path) -> list[str]:
    """List our files that still rely on a name or an anchor that is gone.

    A scan alone would take our override of a removed method for a new method of our own.
    """
    problems = []
    for each in drift:
        for user in filter(found.users.__contains__, each.users):
            if each.change == Change.ANCHOR and found.users[user].missing:
                problems.append(f"{each}\n  Mend or delete {user}.")
            elif each.change == Change.GONE and _still_uses(found, user, each):
                problems.append(
                    f"{each}\n  Mend {user}. If it means something else by that name, delete the "
                    f"name's line from {path.name}."
                )
    return problems


def _still_uses(found: Scan, file: str, gone: Drift) -> bool:
    """Return whether our file still has the name, and it leads nowhere in vLLM."""
    user, name = found.users[file], gone.path.rpartition(".")[2]
    if name == MODULE:
        return any(f"{each}.".startswith(f"{gone.name}.") for each in user.missing)
    if file not in found.sources.ours or any(name == each.name for each in user.used):
        return False
    text = found.sources.texts[found.sources.ours[file].file]
    return re.search(rf"\b{re.escape(name)}\b", text) is not None
