"""Follows the control file, in a thread, so that a step never waits for the disk."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from graft.control.parser import MAX_BYTES, override, parse, values_of
from graft.control.salvage import readable, usable
from graft.control.status import HEARTBEAT_SECONDS, Status, digest_of
from graft.errors import GraftError
from graft.settings import Settings

logger = logging.getLogger("vllm.graft.control")

POLL_SECONDS = 0.2

Reading = bytes | str | None  # the content, or why it cannot be read, or None for no file


class Watcher:
    def __init__(self, path: Path, boot: Settings, parent: int | None = None) -> None:
        """`parent` is the id of the parent process, if the engine is of no use without it."""
        self.path, self.boot, self.parent = path, boot, parent
        self.settings = boot  # the last good ones
        self.status = Status(values_of(boot), boot=values_of(boot))
        self.stopped = threading.Event()
        self._reported = 0.0
        self._seen = self._taken = self._read()
        if self._taken is not None:
            self._take(self._taken)
        if self.status.error and isinstance(self._taken, bytes):
            self._salvage(self._taken)

    def start(self) -> None:
        threading.Thread(target=self._run, name="graft-control", daemon=True).start()

    def poll(self) -> None:
        if self.parent not in (None, os.getppid()):
            self._withdraw()
            return
        # Only what two polls in a row have seen counts, which passes over a file being written.
        previous, self._seen = self._seen, self._read()
        changed = previous == self._seen != self._taken
        if changed:
            self._taken = self._seen
            self._take(self._taken)
        if changed or time.monotonic() - self._reported > HEARTBEAT_SECONDS:
            self._reported = time.monotonic()
            with contextlib.suppress(OSError):  # `graft ctl` will say that no server answers
                self.status.write(self.path)

    def _run(self) -> None:
        self.poll()
        while not self.stopped.wait(POLL_SECONDS):
            self.poll()

    def _withdraw(self) -> None:
        self.stopped.set()
        with contextlib.suppress(OSError):  # it then goes stale
            Status.remove(self.path)
        logger.warning("graft: the API server is gone, so %s is no longer followed.", self.path)

    def _salvage(self, content: bytes) -> None:
        """At boot there are no last good settings, so the file's good keys stand in for them."""
        if values := usable(self.boot, readable(content)):
            self.settings = override(self.boot, values)
            self.status.values = values_of(self.settings)
            logger.warning("graft: starting with the good part of %s: %s", self.path, values)

    def _read(self) -> Reading:
        try:
            if self.path.exists() and not self.path.is_file():  # a pipe would block
                return "It is not a regular file."
            with self.path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            return f"It cannot be read: {error.strerror}."

    def _take(self, reading: Reading) -> None:
        self.status.digest = digest_of(reading.encode() if isinstance(reading, str) else reading)
        try:
            if isinstance(reading, str):
                raise GraftError(reading)
            self.settings = override(self.boot, {} if reading is None else parse(reading))
        except GraftError as error:
            self.status.error = str(error)
            self.status.refusals += 1
            logger.warning("graft: %s was refused, and the settings stay. %s", self.path, error)
        else:
            self.status.error, self.status.values = None, values_of(self.settings)
            source = "the boot settings" if reading is None else self.path
            logger.info("graft: now serving with %s: %s", source, self.status.values)
