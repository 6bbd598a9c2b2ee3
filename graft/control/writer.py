"""Changes the control file, and waits for the server's answer."""

import re
import time
import uuid
from pathlib import Path
from typing import Any

from graft.control.parser import parse
from graft.control.status import Status, digest_of, write_atomically
from graft.errors import GraftError


def parse_words(request: str) -> dict[str, Any]:
    """Settings on one line, as in `tau 0.3 nodes 15`."""
    lines = re.sub(r" (?=tau|live|uncut|nodes|max)", "\n", request.lower())
    return parse(lines.encode(errors="replace"))


def as_lines(values: dict[str, Any]) -> list[str]:
    return [f"{key}: {value}" for key, value in values.items()]


def merged(kept: dict[str, Any], changes: dict[str, Any]) -> bytes:
    if changes.keys() & {"tau", "live"}:
        kept = {key: value for key, value in kept.items() if key not in ("tau", "live")}
    # The mark tells the server's answer to this write from one to an earlier, equal file.
    lines = [f"# graft ctl {uuid.uuid4().hex[:8]}", *as_lines(kept | changes)]
    return "".join(f"{line}\n" for line in lines).encode()


def put(path: Path, content: bytes | None, seconds: float) -> Status | None:
    """Writes or deletes the file. Gives None if no server takes it in time."""
    if content is None:
        path.unlink(missing_ok=True)
    else:
        write_atomically(path, content)
    deadline = time.monotonic() + seconds
    while (status := Status.read(path)) is None or status.digest != digest_of(content):
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)
    if status.error:
        raise GraftError(f"The server refused {path}. {status.error}")
    return status
