"""Pin another vLLM, lock the dependencies again, and show what has changed under graft."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from graft.errors import GraftError
from graft.patcher.package import Package
from graft.patcher.record import read_record
from graft.patcher.review import COMMAND, review

ROOT = Path(__file__).parent.parent
_FILES = (
    "*.md",
    "*.toml",
    "*.yaml",
    ".env.example",
    ".github/**/*.yaml",
    "Dockerfile",
    "Makefile",
    "compose/*.yaml",
    "docs/**/*.md",
    "graft/patcher/plan.py",
    "recipes/*.env",
)
_WHEELS = ".venv/wheels"
_VERSION = r"\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?"
_PIN = re.compile(rf'(vllm==|vllm-openai:v|graft\.vllm=|PINNED_VERSION = "|vLLM\s+)({_VERSION})')
# A figure stays with the version that it was measured on.
_MEASUREMENT = re.compile(r"\b(figures?|measured)\b", re.IGNORECASE)


def pins(root: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    """Yield each place that names the pinned version, which is the match's second group."""
    for path in sorted({path for pattern in _FILES for path in root.glob(pattern)}):
        text = path.read_text()
        for match in _PIN.finditer(text):
            before, after = text[: match.start()], text[match.start() :]
            paragraph = before.rpartition("\n\n")[2] + after.partition("\n\n")[0]
            if not (match[1].startswith("vLLM") and _MEASUREMENT.search(paragraph)):
                yield path, match


def rewrite(root: Path, version: str) -> list[Path]:
    """Pin the version everywhere, and return the files that changed."""
    outdated = [(path, match) for path, match in pins(root) if match[2] != version]
    for path, match in reversed(outdated):
        text = path.read_text()
        path.write_text(text[: match.start(2)] + version + text[match.end(2) :])
    return sorted({path for path, _ in outdated})


def unpack(root: Path, version: str | None) -> Package:
    """Download that vLLM, or else the newest, without its dependencies."""
    folder, wanted = (
        root / _WHEELS / (version or "newest"),
        f"vllm=={version}" if version else "vllm",
    )
    install = [str(root / ".venv/bin/uv"), "pip", "install", "--quiet", "--python", sys.executable]
    if subprocess.run([*install, "--no-deps", "--upgrade", "--target", folder, wanted]).returncode:
        raise GraftError(f"uv could not install {wanted} into {folder}.")
    return Package.find(folder / "vllm")


def check(root: Path, pinned: str, version: str | None) -> int:
    """Show the findings, and return 0 only if there is nothing to move to."""
    new = unpack(root, version)
    old = new if new.version() == pinned else unpack(root, pinned)
    return int(review(old, new, read_record()) > 0 or new.version() != pinned)


def move(root: Path, pinned: str, version: str) -> int:
    for path in rewrite(root, version):
        print(f"rewrote {path.relative_to(root)}", flush=True)
    if subprocess.run(["make", "lock"], cwd=root).returncode:
        print("`make lock` failed. Mend that, or run this with the old version.", file=sys.stderr)
        return 1
    try:
        review(unpack(root, pinned), unpack(root, version), read_record())
    except (GraftError, OSError) as error:
        print(f"vLLM {version} is pinned, but its diffs cannot be shown: {error}", file=sys.stderr)
    print("\nNow run `make patch`, which installs that vLLM.")
    print(f"`{COMMAND} {_WHEELS}/{pinned}/vllm` then shows the findings that are left.")
    return 0


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.upgrade", description=__doc__)
    parser.add_argument("version", metavar="VERSION", nargs="?", help="of vLLM, such as 1.2.3")
    parser.add_argument(
        "--check", action="store_true", help="only show the changes; VERSION defaults to the newest"
    )
    args = parser.parse_args(argv)
    version = args.version and args.version.removeprefix("v")
    if not (args.check and version is None) and not re.fullmatch(_VERSION, version or ""):
        parser.error(
            "VERSION must be a release such as 1.2.3" + f", not {version!r}." * bool(version)
        )
    pinned = next(match[2] for _, match in pins(root) if match[1].startswith("PINNED_VERSION"))
    try:
        return check(root, pinned, version) if args.check else move(root, pinned, version)
    except (GraftError, OSError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
