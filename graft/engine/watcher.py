"""A thread follows the control file, so that a step never waits for the disk."""

import contextlib
import hashlib
import logging
import multiprocessing
import os
import threading
import time
from pathlib import Path

from graft.control.parser import MAX_BYTES, override, parse, values_of
from graft.control.quoting import cause_of
from graft.control.salvage import readable, usable
from graft.control.status import HEARTBEAT_SECONDS, Status, digest_of
from graft.control.trial import Trial
from graft.engine.lease import Lease
from graft.errors import GraftError
from graft.settings import Settings

logger = logging.getLogger("vllm.graft.control")

POLL_SECONDS = 0.2

Reading = bytes | str | None  # the content, or why it cannot be read, or None for no file


class Watcher:
    def __init__(self, path: Path, boot: Settings, parent: int | None = None) -> None:
        """`parent` is the id of the parent process, if the engine is of no use without it."""
        self.path, self.boot, self.parent = path, boot, parent
        self.settings = boot  # in effect
        self.status = Status(values_of(boot), boot=values_of(boot), server=_identity(path))
        self.stopped = threading.Event()
        self._own = boot  # the control file's last good settings
        self._lease = Lease(path)
        self._turn: tuple[str, int] | None = None  # the trial's, as of the last poll
        self._reported = 0.0
        self._seen = self._taken = self._read()
        if self._taken is not None:
            self._take(self._taken)
        if self.status.error and isinstance(self._taken, bytes):
            self._salvage(self._taken)
        self._use(self._own)

    def start(self) -> None:
        threading.Thread(target=self._run, name="graft-control", daemon=True).start()

    def poll(self) -> None:
        if self.parent not in (None, os.getppid()):
            self._withdraw()
            return
        # Only what two polls in a row have seen counts, which passes over a file being written.
        previous, self._seen = self._seen, self._read()
        changed = previous == self._seen != self._taken
        self._lease.poll()
        if changed:
            self._taken = self._seen
            self._take(self._taken)
            if self._lease.trial and self._lease.trial.base != self.status.digest:
                self._lease.end(f"{self.path} was changed")
        answered = self.status.trial
        self._follow(self._lease.trial)
        changed |= self.status.trial != answered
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
        Status.remove(self.path)
        logger.warning("graft: the API server is gone, so %s is no longer followed.", self.path)

    def _use(self, settings: Settings) -> None:
        self.settings, self.status.values = settings, values_of(settings)

    def _follow(self, trial: Trial | None) -> None:
        """A trial's settings stand in for the file's."""
        turn = (trial.run, trial.turn) if trial else None
        if trial is None:
            self.status.trial = None
            self._use(self._own)
        elif turn != self._turn:
            error = self._try(trial.settings)
            self.status.trial = dict(run=trial.run, holder=trial.holder, turn=None, error=error)
        elif self.status.trial:
            # Answered one poll late, by when every engine of a data-parallel server has seen it.
            self.status.trial = self.status.trial | {"turn": trial.turn}
        self._turn = turn

    def _try(self, text: str | None) -> str | None:
        """If the trial's settings are refused, the reason is returned."""
        try:
            values = {} if text is None else parse(text.encode(errors="replace"))
            self._use(override(self.boot, values))
        except GraftError as error:
            self._use(self._own)
            return str(error)
        return None

    def _salvage(self, content: bytes) -> None:
        """At boot there are no last good settings, so the file's good keys stand in for them."""
        if values := usable(self.boot, readable(content)):
            self._own = override(self.boot, values)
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
            self._own = override(self.boot, {} if reading is None else parse(reading))
        except GraftError as error:
            self.status.error, self.status.cause = str(error), cause_of(error)
            self.status.refusals += 1
            logger.warning("graft: %s was refused, and the settings stay. %s", self.path, error)
        else:
            self.status.error = self.status.cause = None
            source = "the boot settings" if reading is None else self.path
            logger.info("graft: now serving with %s: %s", source, values_of(self._own))


def _identity(path: Path) -> str:
    """The id is new at each start, and the same in every engine, since children inherit the key."""
    key = bytes(multiprocessing.current_process().authkey)
    return hashlib.sha256(key + os.fsencode(path)).hexdigest()[:16]
