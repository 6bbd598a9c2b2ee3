"""Read and write the files of an installed vLLM."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.patch import MARKER, names_marked_in, unpatched

_SCRATCH_SUFFIX = ".graft-tmp"


def encode(text: str) -> bytes:
    """Restore the bytes that `Package.read` read, whatever their encoding."""
    return text.encode(errors="surrogateescape")


def printable(text: str) -> str:
    return encode(text).decode(errors="backslashreplace")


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
        import fcntl  # Windows lacks it, and the client imports this module.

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
        """Return the release, without a build tag such as +cu129."""
        match = re.search(r"^__version__ = .*?['\"]([^'\"+]+)", self.read("_version.py"), re.M)
        return match[1] if match else "unknown"

    def has(self, file: str) -> bool:
        return (self.root / file).is_file()

    def read(self, file: str) -> str:
        return (self.root / file).read_bytes().decode(errors="surrogateescape")

    def original(self, file: str) -> str:
        """Return the file's text without its patches. A missing file has no text."""
        return unpatched(self.read(file)) if self.has(file) else ""

    def installed_files(self) -> set[str]:
        """Return the files that the installer recorded. A checkout or a bare copy has none."""
        root = self.root.absolute()
        found = importlib.metadata.distributions(name="vllm", path=[str(root.parent)])
        paths = (path for distribution in found for path in distribution.files or ())
        return {"/".join(path.parts[1:]) for path in paths if path.parts[0] == root.name}

    def marked_files(self) -> set[str]:
        """Return the readable files with a marker, even that of a patch that no longer exists."""
        files = (path.relative_to(self.root).as_posix() for path in self.root.rglob("*.py"))
        return {file for file in files if self._is_marked(file)}

    def _is_marked(self, file: str) -> bool:
        try:
            text = self.read(file) if self.has(file) else ""
        except PermissionError:
            return False
        return MARKER in text and bool(names_marked_in(text))

    def write_all(self, texts: Mapping[str, str]) -> None:
        """Replace all of the files or none. Each may be a hard link into an installer's cache."""
        try:
            with ExitStack() as cleanup, ExitStack() as undo:
                staged = {}
                for file, text in texts.items():
                    staged[file] = self._stage(file, text, cleanup)
                for file, (new, old) in staged.items():
                    new.replace(self.root / file)
                    undo.callback(self._put_back, file, old)
                undo.pop_all()
        except OSError as error:
            raise GraftError(
                f"{self.root} was left as it is, because {file} cannot be replaced: {error}\n"
                "Run this as a user who may write there, on a file system that is writable and "
                "has room."
            ) from None

    def _stage(self, file: str, text: str, cleanup: ExitStack) -> tuple[Path, Path]:
        """Write the new and the old text beside the file, so that a rename can install either."""
        path = self.root / file
        new, old = (path.with_name(f"{path.name}.{age}{_SCRATCH_SUFFIX}") for age in ("new", "old"))
        cleanup.callback(_remove, new, old)
        new.write_bytes(encode(text))
        shutil.copymode(path, new)
        shutil.copy2(path, old, follow_symlinks=False)
        # Bytecode is matched by size and whole seconds, which two forms of a patch can share.
        _remove(*path.parent.glob(f"__pycache__/{path.stem}.*.pyc"))
        return new, old

    def _put_back(self, file: str, old: Path) -> None:
        try:
            old.replace(self.root / file)
        except OSError as error:
            raise GraftError(
                f"{self.root} is only partly changed: a write failed, and {file} cannot be put "
                f"back: {error}\nMend that, and run this command again."
            ) from None

    def remove_scratch_files(self) -> None:
        """Clear away what a killed run left."""
        _remove(*self.root.rglob(f"*{_SCRATCH_SUFFIX}"))


def _remove(*paths: Path) -> None:
    # On a read-only file system, unlink fails even for a file that is not there.
    for path in filter(os.path.lexists, paths):
        path.unlink()
