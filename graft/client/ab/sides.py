"""What `graft ab` can compare: two URLs, two control settings, or two image tags.

Each class switches the server to one side of the comparison, and returns the URL to measure.
"""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from graft.client import writer
from graft.control.parser import parse
from graft.control.status import Status
from graft.errors import GraftError

_WAIT_SECONDS = 15


class Urls:
    """Sides that are running servers, and the base class of the other kinds.

    Use it in a `with` block. On leaving, a subclass undoes what it has changed.
    """

    kind = "URL"
    restarts = False  # whether each activation gives a cold server

    def __enter__(self) -> "Urls":
        return self

    def __exit__(self, *error: object) -> None: ...

    def check(self, side: str) -> None:
        """Raise GraftError if this side cannot be used. Runs before anything is measured."""

    def activate(self, side: str) -> str:
        return side

    def confirm(self) -> None:
        """Raise GraftError if what was measured since `activate` may not be that side."""


class Controls(Urls):
    """Sides that are settings of one server, each applied on top of its original control file."""

    kind = "control setting"

    def __init__(self, path: Path, url: str) -> None:
        status = Status.read(path)
        if status is None:
            raise GraftError(f"No server is watching {path}. Name its file with --control.")
        if status.error:
            raise GraftError(f"Mend or delete {path} first. {status.error}")
        self.path, self.url, self.in_effect = path, url, status.values
        self.final = self.original = path.read_bytes() if path.is_file() else None

    def __exit__(self, *error: object) -> None:
        writer.put(self.path, self.final, _WAIT_SECONDS, undo=False)

    def check(self, side: str) -> None:
        self.activate(side)

    def activate(self, side: str) -> str:
        if writer.put(self.path, self._content(side), _WAIT_SECONDS) is None:
            raise GraftError(f"No server has taken {self.path} within {_WAIT_SECONDS} s.")
        return self.url

    def keep(self, side: str) -> None:
        self.final = self._content(side)

    def _content(self, side: str) -> bytes | None:
        if side.lower() in ("current", "reset"):
            return self.original if side.lower() == "current" else None
        try:
            changes = writer.parse_words(side)
        except GraftError as error:
            raise GraftError(f"{side[:80]!r} is not a control setting. {error}") from None
        return writer.merged(parse(self.original) if self.original else {}, changes)


class Tags(Urls):
    """Sides that are image tags, booted in turn by docker compose with the settings in .env."""

    kind = "image tag"
    restarts = True

    def __init__(self, url: str | None) -> None:
        self.url, self.has_started = url, False

    def __enter__(self) -> "Tags":
        if _docker("compose", "ps", "--quiet", "vllm"):
            raise GraftError("Comparing tags restarts the server. Run `docker compose stop` first.")
        return self

    def __exit__(self, *error: object) -> None:
        if self.has_started:
            _docker("compose", "rm", "--stop", "--force", "vllm")

    def check(self, side: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,127}", side, re.ASCII):
            raise GraftError(f"{side[:80]!r} is not a URL, a control setting or an image tag.")
        if not _docker("images", "--quiet", f"graft:{side}"):
            raise GraftError(f"There is no image graft:{side}. Run `make image TAG={side}`.")

    def activate(self, side: str) -> str:
        self.has_started = True
        try:
            _docker("compose", "up", "--wait", "--no-build", "--force-recreate", "vllm", TAG=side)
        except GraftError as error:
            with contextlib.suppress(GraftError):
                error = GraftError(f"{error}\n{_docker('compose', 'logs', '--tail', '20', 'vllm')}")
            raise error from None
        if self.url:
            return self.url
        return (
            f"http://{_docker('compose', 'port', 'vllm', '8000').replace('0.0.0.0', '127.0.0.1')}"
        )


def kind_of(side: str) -> type[Urls]:
    if "://" in side:
        return Urls
    is_setting = re.search(r"[\s=]", side) or side.lower() in ("off", "reset", "current")
    return Controls if is_setting else Tags


def _docker(*words: str, **variables: Any) -> str:
    result = subprocess.run(
        ["docker", *words], env=os.environ | variables, capture_output=True, text=True
    )
    if result.returncode:
        raise GraftError(f"`docker {' '.join(words)}` failed: {result.stderr.strip()[-1000:]}")
    return result.stdout.strip()
