"""Reads and writes the files of an installed vLLM."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.patch import MARKER

_SCRATCH_SUFFIX = ".graft-tmp"


@dataclass(frozen=True)
class Package:
    root: Path

    @classmethod
    def find(cls, root: Path | None = None) -> "Package":
        if root is None:
            spec = importlib.util.find_spec("vllm")
            if spec is None or spec.origin is None:
                raise GraftError("vLLM is not installed for this Python. Name it with --root.")
            root = Path(spec.origin).parent
        if not (root / "_version.py").is_file():
            raise GraftError(f"{root} is not vLLM's package folder: it has no _version.py.")
        return cls(root)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other patcher. The lock is on the folder, and ends with the process."""
        import fcntl  # which a client on Windows lacks

        folder = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"graft: waiting for another patcher in {self.root}.", file=sys.stderr)
                fcntl.flock(folder, fcntl.LOCK_EX)
            except OSError as error:  # NFS locks no folder
                print(f"graft: cannot lock {self.root}, so run alone: {error}", file=sys.stderr)
            yield
        finally:
            os.close(folder)

    def version(self) -> str:
        """The release, without a build tag such as +cu129."""
        match = re.search(r"^__version__ = .*?['\"]([^'\"+]+)", self.read("_version.py"), re.M)
        return match[1] if match else "unknown"

    def has(self, file: str) -> bool:
        return (self.root / file).is_file()

    def read(self, file: str) -> str:
        return (self.root / file).read_bytes().decode()

    def marked_files(self) -> set[str]:
        """Files with a marker, also those of patches that no longer exist."""
        return {
            path.relative_to(self.root).as_posix()
            for path in self.root.rglob("*.py")
            if MARKER.encode() in path.read_bytes()
        }

    def write(self, file: str, text: str) -> None:
        """Replace the file in one step. It may be a hard link into an installer's cache."""
        path = self.root / file
        scratch = path.with_name(path.name + _SCRATCH_SUFFIX)
        scratch.write_bytes(text.encode())
        shutil.copymode(path, scratch)
        # Bytecode is matched by size and whole seconds, which two forms of a patch can share.
        for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            bytecode.unlink()
        scratch.replace(path)

    def remove_scratch_files(self) -> None:
        """Clear away what a killed run left."""
        for path in self.root.rglob(f"*{_SCRATCH_SUFFIX}"):
            path.unlink()
