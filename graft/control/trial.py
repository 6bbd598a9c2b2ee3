"""`graft ab` and `graft tune` try settings on a server through the trial file.

Its settings stand in for the control file's while the client keeps renewing it. Only one can exist,
and whoever deletes it ends the run for good: a client never makes its file a second time.
"""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from graft.control import places

LEASE_SECONDS = 5.0  # A trial outlasts its last renewal by this long.
_BYTES = 1024


@dataclass(frozen=True)
class Trial:
    run: str  # a random id
    holder: str  # the command, for people to read
    base: str | None  # the digest of the control file that the run started from
    settings: str | None  # as a control file would hold them; None for no file
    turn: int = 0  # counts the changes of `settings`
    beat: int = 0  # counts the renewals, so that no two clocks are compared

    def encode(self) -> bytes:
        """Pad the JSON to a fixed length, so that a single write replaces it in place."""
        return json.dumps(asdict(self)).encode().ljust(_BYTES)

    @classmethod
    def decode(cls, content: bytes) -> "Trial | None":
        try:
            document = json.loads(content)
            values = {each.name: document[each.name] for each in fields(cls)}
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        is_sound = all(isinstance(values[k], kind) for k, kind in cls.__annotations__.items())
        return cls(**values) if is_sound else None

    @classmethod
    def read(cls, path: Path) -> "Trial | None":
        try:
            with path.open("rb") as file:
                return cls.decode(file.read(_BYTES))
        except OSError:
            return None


def files_of(control: Path) -> list[Path]:
    """Return the trial files that exist."""
    return [path for path in places.both(control, places.TRIAL) if os.path.isfile(path)]
