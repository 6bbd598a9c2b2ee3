"""Locate the status and trial files of a control file.

They lie beside it. A server that cannot write there uses a spare folder among the temporary files,
which a client of the same user and machine finds from the control file's path alone.
"""

import contextlib
import errno
import hashlib
import os
import tempfile
from pathlib import Path

STATUS, TRIAL = ".status", ".trial"


def beside(control: Path, suffix: str) -> Path:
    return control.with_name(control.name + suffix)


def spare(control: Path, suffix: str, *, make: bool = False) -> Path:
    """Return the path in the spare folder. Raise OSError if that is missing or open to others."""
    folder = Path(tempfile.gettempdir(), f"graft-{os.geteuid()}")
    if make:
        folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(errno.EACCES, f"Another user can write in {folder}")
    # The file itself is not resolved: in a ConfigMap it is a link whose target keeps changing.
    name = os.fsencode(Path(os.path.realpath(control.parent), control.name))
    return folder / (hashlib.sha256(name).hexdigest()[:16] + suffix)


def both(control: Path, suffix: str) -> list[Path]:
    paths = [beside(control, suffix)]
    with contextlib.suppress(OSError):
        paths.append(spare(control, suffix))
    return paths
