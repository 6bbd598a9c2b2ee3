"""The record lists what graft uses of vLLM. `python -m graft.patcher.scan` writes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

RECORD = Path(__file__).with_name("vllm_uses.json")
COMMAND = "python -m graft.patcher.scan"

# A role says what graft does with a class, beyond using its names.
EXTENDS = "extends"
STANDS_IN = "stands in"  # it replaces the class, or extends it without running its constructor
REBUILDS = "rebuilds"  # it makes one instance from the fields of another


@dataclass(frozen=True)
class Use:
    signature: str
    users: list[str]  # our files, from the repository's root
    body: str | None = None  # a hash, where we replace or mirror the logic
    default: str | None = None  # Only a field has one.
    role: str | None = None
    methods: list[str] = field(default_factory=list)  # if we extend or stand in for the class


@dataclass(frozen=True)
class Anchor:
    text: str
    around: str  # a hash of the statements near it
    reads: list[str] = field(default_factory=list)  # the variables that the inserted lines read


@dataclass(frozen=True)
class UsedFile:
    digest: str  # While the unpatched text has this hash, the file need not be parsed.
    names: dict[str, Use] = field(default_factory=dict)  # by the dotted path from the module
    anchors: dict[str, Anchor] = field(default_factory=dict)  # by the patch's name


Record = dict[str, UsedFile]  # by the file, relative to the vllm package


def read_record(path: Path = RECORD) -> Record:
    return {
        file: UsedFile(
            each["digest"],
            {name: Use(**use) for name, use in each.get("names", {}).items()},
            {name: Anchor(**anchor) for name, anchor in each.get("anchors", {}).items()},
        )
        for file, each in json.loads(path.read_text()).items()
    }


def format_record(record: Record) -> str:
    """Return JSON with one line for each name and anchor, so that its diff can be reviewed."""
    files = (
        f'"{file}": {{"digest": "{used.digest}"'
        f"{_section('names', used.names)}{_section('anchors', used.anchors)}}}"
        for file, used in sorted(record.items())
    )
    return "{\n" + ",\n".join(files) + "\n}\n"


def _section(title: str, entries: Mapping[str, Use | Anchor]) -> str:
    lines = ",\n".join(
        f'  "{name}": {json.dumps({key: each for key, each in asdict(entry).items() if each})}'
        for name, entry in sorted(entries.items())
    )
    return f', "{title}": {{\n{lines}\n}}' if lines else ""
