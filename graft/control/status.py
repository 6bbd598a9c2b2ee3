"""The server reports in the status file what it made of the control file."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from graft.control import places

VERSION = 1
HEARTBEAT_SECONDS = 2
_REQUIRED = ("values", "digest", "error", "refusals", "time")


@dataclass
class Status:
    values: dict[str, Any] = field(default_factory=dict)  # the settings in effect
    digest: str | None = None  # the hash of the control file last read; None if there is none
    error: str | None = None  # why that file was refused
    refusals: int = 0  # since boot
    boot: dict[str, Any] | None = None  # the settings with no file; /metrics lacks them
    server: str = ""  # an id that is new at each start, and is also on /metrics
    trial: dict[str, Any] | None = None  # the current trial's run, holder, turn and error
    cause: str | None = None  # `error` without the file's text, for /metrics
    time: float = field(default=0, compare=False)  # when it was written, by the server's clock

    def write(self, control: Path) -> None:
        document = {"version": VERSION, **asdict(self), "time": time.time()}
        content = json.dumps(document).encode() + b"\n"
        try:
            write_atomically(places.beside(control, places.STATUS), content)
        except OSError:
            write_atomically(places.spare(control, places.STATUS, make=True), content)

    @classmethod
    def read(cls, control: Path) -> "Status | None":
        """Return the latest status, however old. `Heartbeat` tells whether its server runs."""
        found = filter(None, map(cls.load, places.both(control, places.STATUS)))
        return max(found, key=lambda status: status.time, default=None)

    @classmethod
    def load(cls, path: Path) -> "Status | None":
        try:
            document = json.loads(path.read_bytes())
            document["time"] = float(document["time"])
            names = {*_REQUIRED, *(document.keys() & cls.__dataclass_fields__.keys())}
            return cls(**{name: document[name] for name in names})
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    @staticmethod
    def remove(control: Path) -> None:
        for path in places.both(control, places.STATUS):
            with contextlib.suppress(OSError):  # it then goes stale
                path.unlink()


def digest_of(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file by a rename. It keeps its mode, and its owner where we may set that."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.write_bytes(content)
        # The file may be new, or its file system may lack modes.
        with contextlib.suppress(OSError):
            shutil.copymode(path, scratch)
            os.chown(scratch, path.stat().st_uid, path.stat().st_gid)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
