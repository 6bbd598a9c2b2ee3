"""Check a run's results folder beforehand, and save into it without overwriting."""

import itertools
import os
import tempfile
from pathlib import Path

from graft.errors import GraftError

_ROOM_BYTES = 1 << 20  # more than the files of a usual run take


def require_usable(folder: Path) -> None:
    if os.path.exists(folder / "ab.json"):
        raise GraftError(f"{folder} holds earlier results. Give another --out.")
    require_writable(folder)


def require_writable(folder: Path) -> None:
    """Make the folder and write in it, since nothing else reveals a full disk or a quota."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_ROOM_BYTES))  # zeros may be compressed away
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        raise GraftError(f"{_fault(folder, error)} Give another --out.") from None


def save(folder: Path, contents: dict[str, bytes], stem: str = "ab") -> list[Path]:
    """Save one file for each suffix. If the folder fails, use a temporary one and raise."""
    try:
        return _add(folder, contents, stem)
    except OSError as error:
        fault = _fault(folder, error)
    try:
        spare = _add(Path(tempfile.mkdtemp(prefix=f"graft-{stem}-")), contents, stem)
    except OSError:
        raise GraftError(fault) from None
    raise GraftError(f"{fault} They are in {spare[0].parent} instead.")


def _add(folder: Path, contents: dict[str, bytes], stem: str) -> list[Path]:
    """Write under the first free name of ab, ab-2 and so on, since runs may share a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        made = []
        try:
            for suffix, content in contents.items():
                path = folder / (stem + f"-{number}" * (number > 1) + suffix)
                with path.open("xb") as file:
                    made.append(path)
                    file.write(content)
            break
        except OSError as error:
            for path in made:
                path.unlink()
            if not isinstance(error, FileExistsError):
                raise
    return made


def _fault(folder: Path, error: OSError) -> str:
    return f"The results cannot be written in {folder}: {error.strerror}."
