"""Change the control file, and wait for the server's answer."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from graft.control import folder
from graft.control.parser import parse
from graft.control.status import Status, digest_of, write_atomically
from graft.errors import GraftError

CHANGE_THE_SOURCE = (
    "If it is a ConfigMap, run `kubectl edit configmap NAME`, and the server will follow. "
    "Otherwise change the file from where its folder can be written in."
)

Listener = Callable[[], Status | None]  # A listener returns the server's latest status.


class ReadOnlyError(GraftError):
    """The control file lies in a folder that cannot be written in."""


def parse_words(request: str) -> dict[str, Any]:
    """Parse settings that stand on one line, as in `tau 0.3 nodes 15`."""
    words = re.sub(r"(\bnodes[ :=]+)?\bchain\b", "nodes chain", request.lower())
    lines = re.sub(r" (?=tau|live|uncut|nodes|max)", "\n", words)
    return parse(lines.encode(errors="replace"))


def as_lines(values: dict[str, Any]) -> list[str]:
    return [f"{key}: {value}" for key, value in values.items()]


def overlaid(kept: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if changes.keys() & {"tau", "live"}:
        kept = {key: value for key, value in kept.items() if key not in ("tau", "live")}
    return kept | changes


def merged(kept: dict[str, Any], changes: dict[str, Any]) -> bytes:
    # A random comment makes this file's digest unique, so that an old status cannot match it.
    lines = [f"# graft ctl {uuid.uuid4().hex[:8]}", *as_lines(overlaid(kept, changes))]
    return "".join(f"{line}\n" for line in lines).encode()


@contextlib.contextmanager
def held(path: Path, listen: Listener) -> Iterator["HeldFile"]:
    """Lock the control file against other writers, since the server answers one at a time."""
    target = Path(os.path.realpath(path))
    try:
        with folder.locked(target.parent):
            yield HeldFile(path, target, listen)
    except OSError as error:
        state = folder.state_of(target.parent)
        if state == folder.READ_ONLY:
            # A ConfigMap's file is a link into a folder that its user has never seen.
            shown = path.parent if target.is_relative_to(path.parent.resolve()) else target.parent
            raise ReadOnlyError(
                f"{path} cannot be changed. The folder {shown} is read-only. {CHANGE_THE_SOURCE}"
            ) from None
        cause = "" if state == folder.WRITABLE else f"The folder {target.parent} is {state}: "
        raise GraftError(f"{path} cannot be changed. {cause}{error.strerror}.") from None


class HeldFile:
    """This is a locked control file. Writes go to `target`, which is `path` with links resolved."""

    def __init__(self, path: Path, target: Path, listen: Listener) -> None:
        if target.exists() and not target.is_file():
            raise GraftError(f"{path} cannot be changed. {target} is not a regular file.")
        self.path, self.target, self.listen = path, target, listen

    def read(self) -> bytes | None:
        try:
            return self.target.read_bytes()
        except FileNotFoundError:
            return None

    def put(self, content: bytes | None, seconds: float) -> Status | None:
        """Write the file, or delete it for None. Return None if no server takes it in time.

        A refusal or an interrupt leaves the file as it was.
        """
        undo = content is not None  # a deletion is never refused
        before = self.read() if undo else None
        try:
            status = self._ask(content, seconds)
        except KeyboardInterrupt:
            if undo and self.read() == content:
                self._write(before)
            raise
        if status is None or not status.error:
            return status
        if undo and self.read() == content:  # unless an editor has changed it since
            self._ask(before, seconds)  # This waits, so the next reader meets no old refusal.
        raise GraftError(f"The server refused the change to {self.path}. {status.error}")

    def _write(self, content: bytes | None) -> None:
        if content is None:
            self.target.unlink(missing_ok=True)
        else:
            write_atomically(self.target, content)

    def _ask(self, content: bytes | None, seconds: float) -> Status | None:
        self._write(content)
        # A stopped server's last status may match too, so wait for one with a new timestamp. It is
        # not compared with our clock, which may differ from the server's.
        earlier, deadline = self.listen(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.05)
            status = self.listen()
            is_new = status and (earlier is None or status.time != earlier.time)
            if status and is_new and status.digest == digest_of(content) and not status.trial:
                return status
        return None
