"""The status file, in which the server reports what it made of the control file."""

import hashlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
HEARTBEAT_SECONDS = 2


@dataclass
class Status:
    values: dict[str, Any] = field(default_factory=dict)  # in effect
    digest: str | None = None  # of the control file last read; None if there is none
    error: str | None = None  # why that file was refused
    refusals: int = 0  # since boot

    def write(self, control: Path) -> None:
        document = {"version": VERSION, "time": time.time(), **asdict(self)}
        write_atomically(_beside(control), json.dumps(document).encode() + b"\n")

    @classmethod
    def read(cls, control: Path) -> "Status | None":
        """None unless a running server keeps the file fresh."""
        try:
            document = json.loads(_beside(control).read_bytes())
            is_fresh = time.time() - document["time"] < 3 * HEARTBEAT_SECONDS
            status = cls(**{name: document[name] for name in cls.__dataclass_fields__})
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return status if is_fresh else None


def digest_of(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    scratch.write_bytes(content)
    scratch.replace(path)


def _beside(control: Path) -> Path:
    return control.with_name(control.name + ".status")
