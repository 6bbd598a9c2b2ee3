"""Hold a server's trial file, and renew it for as long as this process runs."""

import contextlib
import os
import socket
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from graft.control.trial import LEASE_SECONDS, Trial, files_of
from graft.errors import GraftError

_RENEW_SECONDS = 0.25


class Lease:
    def __init__(self, path: Path, command: str, base: str | None, settings: str | None) -> None:
        """Create the trial file at `path`, and start renewing it."""
        holder = f"graft {command} (process {os.getpid()} on {socket.gethostname()})"
        self.path, self.trial = path, Trial(uuid.uuid4().hex, holder, base, settings)
        self.lost: str | None = None  # why it is no longer held
        self._lock, self._released = threading.Lock(), threading.Event()
        try:
            with path.open("xb") as file:
                os.fchmod(file.fileno(), 0o644)  # the server may be another user
                file.write(self.trial.encode())
        except FileExistsError:
            rival = Trial.read(path)
            raise GraftError(in_use(rival.holder if rival else f"The owner of {path}")) from None
        except OSError as error:
            raise GraftError(f"The trial file {path} cannot be made: {error.strerror}.") from None
        self._renewed = time.monotonic()
        threading.Thread(target=self._keep, name="graft-lease", daemon=True).start()

    def ask_for(self, settings: str | None) -> None:
        self.renew(settings=settings, turn=self.trial.turn + 1)

    def renew(self, **changes: Any) -> None:
        with self._lock:
            self.trial = replace(self.trial, beat=self.trial.beat + 1, **changes)
            if time.monotonic() - self._renewed > LEASE_SECONDS:
                self.lost = self.lost or f"it was held up for over {LEASE_SECONDS:g} s"
            if not self.lost:
                with contextlib.suppress(OSError):  # the next renewal may succeed
                    self._rewrite()

    def release(self) -> None:
        self._released.set()
        with self._lock:
            if self._is_ours(Trial.read(self.path)):
                self.path.unlink(missing_ok=True)

    def _keep(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            self.renew()

    def _is_ours(self, found: Trial | None) -> bool:
        return found is not None and found.run == self.trial.run

    def _rewrite(self) -> None:
        """Rewrite the trial file in place, so that a deleted one stays deleted."""
        with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
            if self._is_ours(Trial.decode(file.read())):
                os.pwrite(file.fileno(), self.trial.encode(), 0)
                self._renewed = time.monotonic()
                return
        self.lost = "the server was restarted, or someone ended the run"


def in_use(holder: str) -> str:
    return f"{holder} is trying settings on this server. Wait for it to end, or stop it."


def holder_of(control: Path) -> str | None:
    """Name the run that holds the server. If that run has died, wait for its lease to expire."""
    first: dict[Path, Trial | None] = {}
    deadline = time.monotonic() + LEASE_SECONDS + 1
    while (paths := files_of(control)) and time.monotonic() < deadline:
        for path in paths:
            if (trial := Trial.read(path)) != first.setdefault(path, trial) and trial:
                return trial.holder
        time.sleep(0.05)
    for path in paths:  # The server could not read these, or could not delete them.
        with contextlib.suppress(OSError):
            path.unlink()
    return None


def revoke(control: Path) -> None:
    """End whichever run holds the server."""
    for path in files_of(control):
        with contextlib.suppress(OSError):  # the server's status then still shows the run
            path.unlink()
