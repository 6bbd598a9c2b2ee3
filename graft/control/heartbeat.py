"""Tell a running server's status file from one that a stopped server has left."""

import math
import time
from pathlib import Path

from graft.control import places
from graft.control.status import HEARTBEAT_SECONDS, Status

_MISSED_BEATS = 3  # After this many, the server counts as gone.


class Heartbeat:
    """A heartbeat reads the live status of one control file, even if the two clocks disagree.

    A status is live if its time is close to ours, or if we have lately seen that time change.
    """

    def __init__(self, control: Path) -> None:
        self.control = control
        self._seen: dict[Path, tuple[float, float]] = {}  # (status time, when we saw it change)

    def read(self) -> Status | None:
        found = self._locate()
        return found[0] if found else None

    def find(self) -> tuple[Status, Path] | None:
        """Return the live status and its file. One that looks stale is given time to change."""
        deadline = time.monotonic() + 2 * HEARTBEAT_SECONDS
        while not (found := self._locate()) and self._seen and time.monotonic() < deadline:
            time.sleep(0.05)
        return found

    def _locate(self) -> tuple[Status, Path] | None:
        paths = places.both(self.control, places.STATUS)
        found = [(status, path) for path in paths if (status := Status.load(path))]
        live = [each for each in found if self._is_live(*each)]
        return max(live, key=lambda each: each[0].time, default=None)

    def _is_live(self, status: Status, path: Path) -> bool:
        written, changed = self._seen.get(path, (status.time, -math.inf))
        changed = changed if written == status.time else time.monotonic()
        self._seen[path] = status.time, changed
        age = min(abs(time.time() - status.time), time.monotonic() - changed)
        return age < _MISSED_BEATS * HEARTBEAT_SECONDS
