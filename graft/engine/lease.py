"""A lease follows the trial file, and ends a trial whose client has stopped renewing it."""

import contextlib
import logging
import time
from pathlib import Path

from graft.control.trial import LEASE_SECONDS, Trial, files_of

logger = logging.getLogger("vllm.graft.control")


class Lease:
    def __init__(self, control: Path) -> None:
        self.control = control
        self.trial: Trial | None = None  # in effect
        self._renewed = 0.0
        self._ended: set[str] = set()  # runs, in case their file cannot be deleted
        for path in files_of(control):  # whatever it measured was another server
            if stale := Trial.read(path):
                self._ended.add(stale.run)
        self._delete_ended()

    def poll(self) -> None:
        paths = files_of(self.control)
        trials = filter(None, map(Trial.read, paths))
        found = next((each for each in trials if each.run not in self._ended), None)
        if self.trial and (not paths or (found and found.run != self.trial.run)):
            self.end("its trial file was deleted")
        if found and found != self.trial:
            if not self.trial:
                logger.warning("graft: %s is trying settings on this server.", found.holder)
            self.trial, self._renewed = found, time.monotonic()
        elif time.monotonic() - self._renewed > LEASE_SECONDS:
            self.end(f"it has been silent for {LEASE_SECONDS:g} s")

    def end(self, cause: str) -> None:
        if self.trial:
            logger.warning("graft: the run of %s is over, since %s.", self.trial.holder, cause)
            self._ended.add(self.trial.run)
            self.trial = None
            self._delete_ended()

    def _delete_ended(self) -> None:
        """The deletion tells the client, and the other engines of a data-parallel server."""
        for path in files_of(self.control):
            if (found := Trial.read(path)) and found.run in self._ended:
                with contextlib.suppress(OSError):
                    path.unlink()
