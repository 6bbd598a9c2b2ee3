"""Tell vLLM's own files from a user's copies of them, which hold the same markers."""

import json
from collections.abc import Mapping
from pathlib import Path

from graft.patcher.package import Package
from graft.patcher.patch import Patch, names_marked_in
from graft.patcher.record import Record

# This lists the files that each patch of an earlier graft went into.
HISTORY = Path(__file__).with_name("earlier_patches.json")


def target_files(patches: Mapping[str, Patch]) -> dict[str, set[str]]:
    """Return the files that each patch goes into, or once went into."""
    found = {name: set(files) for name, files in json.loads(HISTORY.read_text()).items()}
    for name, patch in patches.items():
        found.setdefault(name, set()).add(patch.file)
    return found


def remember(record: Record, patches: Mapping[str, Patch]) -> None:
    """Add each recorded patch that has since been deleted, or moved to another file."""
    history, today = target_files({}), {(name, patch.file) for name, patch in patches.items()}
    recorded = {(name, file) for file, used in record.items() for name in used.anchors}
    if left := recorded - today:
        for name, file in left:
            history.setdefault(name, set()).add(file)
        lines = (f'"{name}": {json.dumps(sorted(history[name]))}' for name in sorted(history))
        HISTORY.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def classify_files(package: Package, patches: Mapping[str, Patch]) -> tuple[set[str], set[str]]:
    """Return the files of vLLM that may hold a patch, and the user's copies that hold one."""
    known, marked = target_files(patches), package.marked_files()
    patched_before = set().union(*known.values())
    copies = marked - patched_before
    if copies and (installed := package.installed_files()):
        copies -= installed
    else:  # With no installer's record, a copy is a file that holds another file's patch.
        copies = {file for file in copies if names_marked_in(package.read(file)) & known.keys()}
    # A file that cannot be read may hold a patch too.
    return patched_before | marked - copies, copies
