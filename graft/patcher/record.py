"""The record of what graft uses of vLLM. `python -m graft.patcher.scan` writes it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

RECORD = Path(__file__).with_name("vllm_uses.json")
COMMAND = "python -m graft.patcher.scan"


@dataclass(frozen=True)
class Use:
    signature: str
    users: list[str]  # our files, from the repository's root
    body: str | None = None  # a hash, where we replace or mirror the logic


@dataclass(frozen=True)
class UsedFile:
    digest: str  # of the unpatched text: while it matches, the file need not be parsed
    names: dict[str, Use]  # by the dotted path from the module


Record = dict[str, UsedFile]  # by the file, relative to the vllm package


def read_record(path: Path = RECORD) -> Record:
    return {
        file: UsedFile(each["digest"], {name: Use(**use) for name, use in each["names"].items()})
        for file, each in json.loads(path.read_text()).items()
    }


def format_record(record: Record) -> str:
    """JSON with one line for each name, so that its diff can be reviewed."""
    files = []
    for file, used in sorted(record.items()):
        names = ",\n".join(
            f'  "{name}": {json.dumps({key: each for key, each in asdict(use).items() if each})}'
            for name, use in sorted(used.names.items())
        )
        files.append(f'"{file}": {{"digest": "{used.digest}", "names": {{\n{names}\n}}}}')
    return "{\n" + ",\n".join(files) + "\n}\n"
