"""A probe is an empty file beside the control file, whose name the server shows on /metrics.

It proves that a server sees the client's folder, when that server cannot write its status there.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from graft.control import folder, places

_SUFFIX = ".probe-"


@contextlib.contextmanager
def placed(control: Path) -> Iterator[str]:
    """Place a probe, and yield its name. The folder's lock makes it the only one."""
    with folder.locked(control.parent):
        while left := seen_beside(control):  # A killed command has left this one.
            places.beside(control, _SUFFIX + left).unlink()
        path = places.beside(control, _SUFFIX + (name := uuid.uuid4().hex))
        path.touch()
        try:
            yield name
        finally:
            path.unlink(missing_ok=True)


def seen_beside(control: Path) -> str | None:
    pattern = re.compile(re.escape(control.name + _SUFFIX) + "([0-9a-f]{32})")
    try:
        names = os.listdir(control.parent)
    except OSError:
        return None
    return next((found[1] for found in map(pattern.fullmatch, names) if found), None)
