"""Pins another vLLM: rewrites the version wherever it stands, and locks the dependencies again."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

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
_VERSION = r"\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?"
_PIN = re.compile(rf'(vllm==|vllm-openai:v|graft\.vllm=|PINNED_VERSION = "|vLLM\s+)({_VERSION})')
# A figure stays with the version that it was measured on.
_MEASUREMENT = re.compile(r"\b(figures?|measured)\b", re.IGNORECASE)


def pins(root: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    """Each place that names the pinned version, which is the match's second group."""
    for path in sorted({path for pattern in _FILES for path in root.glob(pattern)}):
        text = path.read_text()
        for match in _PIN.finditer(text):
            before, after = text[: match.start()], text[match.start() :]
            paragraph = before.rpartition("\n\n")[2] + after.partition("\n\n")[0]
            if not (match[1].startswith("vLLM") and _MEASUREMENT.search(paragraph)):
                yield path, match


def rewrite(root: Path, version: str) -> list[Path]:
    """Returns the files that changed."""
    outdated = [(path, match) for path, match in pins(root) if match[2] != version]
    for path, match in reversed(outdated):
        text = path.read_text()
        path.write_text(text[: match.start(2)] + version + text[match.end(2) :])
    return sorted({path for path, _ in outdated})


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.upgrade", description=__doc__)
    parser.add_argument("version", metavar="VERSION", help="of vLLM, such as 1.2.3")
    version = parser.parse_args(argv).version.removeprefix("v")
    if not re.fullmatch(_VERSION, version):
        parser.error(f"VERSION must be a release such as 1.2.3, not {version!r}.")
    for path in rewrite(root, version):
        print(f"rewrote {path.relative_to(root)}", flush=True)
    if subprocess.run(["make", "lock"], cwd=root).returncode:
        print("`make lock` failed. Mend that, or run this with the old version.", file=sys.stderr)
        return 1
    print("Now run `make patch`. It installs that vLLM, and lists what has changed under graft.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
