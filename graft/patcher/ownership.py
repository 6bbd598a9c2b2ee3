"""Tells vLLM's own files from a user's copies of them, which hold the same markers."""

import json
from collections.abc import Mapping
from pathlib import Path

from graft.patcher.package import Package
from graft.patcher.patch import Patch, names_marked_in

# The files that each patch of an earlier graft went into, by the patch's name.
HISTORY = Path(__file__).with_name("earlier_patches.json")


def homes(patches: Mapping[str, Patch], history: Path = HISTORY) -> dict[str, set[str]]:
    """The files that each patch goes into, or once went into."""
    found = {name: set(files) for name, files in json.loads(history.read_text()).items()}
    for name, patch in patches.items():
        found.setdefault(name, set()).add(patch.file)
    return found


def sort_files(package: Package, patches: Mapping[str, Patch]) -> tuple[set[str], set[str]]:
    """Returns the files of vLLM that may hold a patch, and the user's copies that hold one."""
    known, marked = homes(patches), package.marked_files()
    patched_before = set().union(*known.values())
    copies = marked - patched_before
    if copies and (installed := package.installed_files()):
        copies -= installed
    else:  # a copy then shows by a patch that belongs in another file
        copies = {file for file in copies if names_marked_in(package.read(file)) & known.keys()}
    # A file that cannot be read may hold a patch too.
    return patched_before | marked - copies, copies
