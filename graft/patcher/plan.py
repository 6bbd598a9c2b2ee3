"""Work out every file's new text, and every reason not to write it, before anything is written."""

import difflib
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from graft.errors import GraftError
from graft.patcher.ownership import classify_files
from graft.patcher.package import Package, encode
from graft.patcher.patch import (
    MARKER,
    Patch,
    blocks_in,
    names_marked_in,
    patches_if_they_load,
    shipped_patches,
    unpatched,
)

PINNED_VERSION = "0.36.0"


@dataclass
class Plan:
    package: Package
    changes: dict[str, str] = field(default_factory=dict)  # file -> new text
    problems: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)  # the user's copies, which are left alone

    def diff(self) -> str:
        return "".join(
            line
            for file, text in self.changes.items()
            for line in difflib.unified_diff(
                self.package.read(file).splitlines(keepends=True),
                text.splitlines(keepends=True),
                f"a/{file}",
                f"b/{file}",
            )
        )

    def dropped_edits(self, known: Mapping[str, Patch]) -> list[str]:
        """Describe each block that will be dropped, and differs from what these patches write."""
        notes = []
        for file in self.changes:
            for name, block in blocks_in(self.package.read(file)):
                own = known[name].block(name) if name in known else ""
                if block != own:
                    lines = difflib.ndiff(own.splitlines(), block.splitlines())
                    changed = "".join(f"\n  {line}" for line in lines if line[0] in "+-")
                    notes.append(
                        f"{file}: the block {name} was edited, or is from another version of "
                        f"graft. It differs in these lines:{changed}"
                    )
        return notes

    def write(self) -> None:
        assert not self.problems
        self.package.remove_scratch_files()
        self.package.write_all(self.changes)


def make_plan(package: Package, patches: Mapping[str, Patch]) -> Plan:
    """Plan for vLLM to hold exactly these patches. With none, this is a revert."""
    files, copies = classify_files(package, {**patches_if_they_load(), **patches})
    plan = Plan(package, copies=sorted(copies))
    if patches and package.version() != PINNED_VERSION:
        plan.problems.append(
            f"vLLM is version {package.version()}, and the patches are for {PINNED_VERSION}."
        )
    for file in sorted(files):
        here = {name: patch for name, patch in patches.items() if patch.file == file}
        try:
            if package.has(file):
                _plan_file(plan, file, here)
            else:
                plan.problems += [f"{name}: {file}: 0 matches, the file is gone." for name in here]
        except OSError as error:
            raise GraftError(
                f"{package.root} was left as it is, because {file} cannot be read: {error}"
            ) from None
    return plan


def is_applied(package: Package, name: str, patch: Patch) -> bool:
    text = package.read(patch.file) if package.has(patch.file) else ""
    return patch.block(name) in text.replace("\r\n", "\n")


def require_applied(names: Iterable[str], feature: str) -> None:
    """Refuse a feature unless the installed vLLM holds these patches, in their current form."""
    package, patches = Package.find(), shipped_patches()
    if missing := [name for name in names if not is_applied(package, name, patches[name])]:
        raise GraftError(
            f"{feature} needs patches that the vLLM in {package.root} lacks, or holds in another "
            f"form: {', '.join(missing)}. Run `graft patch`."
        )


def _plan_file(plan: Plan, file: str, patches: Mapping[str, Patch]) -> None:
    current = plan.package.read(file)
    text = unpatched(current)
    if names_marked_in(text):
        plan.problems.append(f"{file}: a `{MARKER}` marker has lost its partner. Reinstall vLLM.")
        return

    insertions = []
    for name, patch in patches.items():
        offsets = patch.offsets(text)
        if len(offsets) == 1:
            insertions.append((offsets[0], name))
        else:
            plan.problems.append(_describe_drift(name, patch, text, len(offsets)))
    for offset, name in sorted(insertions, reverse=True):
        newline = "\r\n" if text.endswith("\r\n", 0, offset) else "\n"
        text = text[:offset] + patches[name].block(name).replace("\n", newline) + text[offset:]

    try:
        if patches:
            compile(encode(text), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        plan.problems.append(f"{', '.join(patches)}: {file}: the result does not compile: {error}")
    if text != current:
        plan.changes[file] = text


def _describe_drift(name: str, patch: Patch, text: str, matches: int) -> str:
    line, nearest = patch.nearest(text)
    return (
        f"{name}: {patch.file}: {matches} matches, expected 1.\n"
        f"  anchor:\n{textwrap.indent(patch.anchor.rstrip(), '  | ')}\n"
        f"  nearest text, at line {line}:\n{textwrap.indent(nearest.rstrip(), '  | ')}"
    )
