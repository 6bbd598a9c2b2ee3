"""Lock the control file's folder, and find out whether it can be written in."""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

WRITABLE, READ_ONLY = "writable", "read-only"
_STATES = {
    "gone": (errno.ENOENT, errno.ENOTDIR, errno.ESTALE),
    READ_ONLY: (errno.EROFS, errno.EACCES, errno.EPERM),
    "full": (errno.ENOSPC, errno.EDQUOT),
}


def state_of(folder: Path) -> str:
    """Find the state by writing, since a mount whose folder was deleted still looks writable."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".graft-", buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        return next((name for name, codes in _STATES.items() if error.errno in codes), "failing")
    return WRITABLE


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder's own descriptor, so that no file is left behind. This is not reentrant."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
