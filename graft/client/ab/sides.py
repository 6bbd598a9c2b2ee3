"""`graft ab` can compare two URLs, two control settings, or two image tags.

Each class switches the server to one side of the comparison, and returns the URL to measure.
"""

import contextlib
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graft.client import identity, lease, remote, writer
from graft.client.ab.compose import Service, docker
from graft.client.address import Address, without_secrets
from graft.control import places
from graft.control.heartbeat import Heartbeat
from graft.control.parser import parse, settings_of
from graft.control.quoting import cause_of
from graft.control.salvage import refusal
from graft.control.status import Status, digest_of
from graft.control.trial import LEASE_SECONDS
from graft.errors import GraftError

_WAIT_SECONDS = 15


class Urls:
    """These sides are running servers. The other kinds of side extend this class.

    Use it in a `with` block. On leaving, a subclass undoes what it has changed.
    """

    kind = "URL"
    restarts = False  # whether each activation gives a cold server

    def __enter__(self) -> "Urls":
        return self

    def __exit__(self, *error: object) -> None: ...

    def check(self, side: str) -> None:
        """Raise GraftError if this side cannot be used. This runs before any measurement."""
        Address.of(side)

    def activate(self, side: str) -> str:
        return side

    def confirm(self) -> None:
        """Raise GraftError if what was measured since `activate` may not be that side."""


class Controls(Urls):
    """These sides are settings of one server, each applied on top of its control file.

    They go in a trial file, which the server drops by itself if this process dies.
    """

    kind = "control setting"

    def __init__(self, path: Path, url: str, command: str = "ab") -> None:
        self.path, self.url, self.command = path, url, command
        self._lease: lease.Lease | None = None
        self._heartbeat = Heartbeat(path)
        if not (found := self._heartbeat.find()):
            raise GraftError(
                f"No server is watching {path}. Name its file with --control. If the server has "
                "that folder read-only, run this command in its container."
            )
        self._trial_file = found[1].with_suffix(places.TRIAL)
        if holder := lease.holder_of(path):
            raise GraftError(lease.in_use(holder))
        self.original = self._read()
        status = self._wait(lambda now: now.digest == digest_of(self.original) and not now.trial)
        if status.error:
            raise GraftError(f"Mend or delete {path} first. {status.error}")
        self.in_effect, self._boot = status.values, settings_of(status.boot or {})

    def __enter__(self) -> "Controls":
        identity.require_same(self._heartbeat, self.url)
        print(
            f"graft {self.command} changes the settings of the live server at "
            f"{Address.of(self.url)}, for all of its traffic. It returns to {self.path} when this "
            f"command ends, or within {LEASE_SECONDS:g} s if it is killed.",
            file=sys.stderr,
            flush=True,
        )
        return self

    def __exit__(self, *error: object) -> None:
        if self._lease:
            run = self._lease.trial.run
            self._lease.release()
            self._lease = None
            if self._heartbeat.read():
                with contextlib.suppress(GraftError):  # a server that has stopped keeps no trial
                    self._wait(lambda now: not now.trial or now.trial["run"] != run)

    def check(self, side: str) -> None:
        if cause := refusal(self._boot, self._values(side)):
            raise GraftError(f"The server cannot take {side[:80]!r}. {cause}")

    def activate(self, side: str) -> str:
        settings = "\n".join(writer.as_lines(self._values(side))) or None
        if self._lease:
            self._lease.ask_for(settings)
        else:
            base = digest_of(self.original)
            self._lease = lease.Lease(self._trial_file, self.command, base, settings)
        if cause := self._answer()["error"]:
            raise GraftError(f"The server cannot take {side[:80]!r}. {cause}")
        return self.url

    def confirm(self) -> None:
        self._answer()
        # The URL may be a load balancer.
        identity.require_same(self._heartbeat, self.url, or_silent=True)

    def keep(self, side: str) -> None:
        """Write this side to the control file, which ends the run."""
        values = self._values(side)
        with writer.held(self.path, self._heartbeat.read) as file:
            self._require_valid()
            if side.lower() != "current":
                content = writer.merged({}, values) if values else None
                if file.put(content, _WAIT_SECONDS) is None:
                    raise GraftError(f"{self.path} was changed, but no server has taken it.")
                self.original = content

    def _read(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    def _values(self, side: str) -> dict[str, Any]:
        if side.lower() == "reset":
            return {}
        try:
            changes = {} if side.lower() == "current" else writer.parse_words(side)
        except GraftError as error:
            shown = without_secrets(side)[:80]
            raise GraftError(f"{shown!r} is not a control setting. {cause_of(error)}") from None
        return writer.overlaid(parse(self.original) if self.original else {}, changes)

    def _require_valid(self) -> None:
        if self._lease:
            self._lease.renew()
        cause = self._lease and self._lease.lost
        if self._read() != self.original:
            cause = f"{self.path} was changed"
        if cause:
            raise GraftError(f"The run is void, since {cause}. The server has its own settings.")

    def _answer(self) -> dict[str, Any]:
        """Wait for the server's answer to the trial's latest settings."""
        assert self._lease
        asked = self._lease.trial

        def is_answered(status: Status) -> bool:
            self._require_valid()
            trial = status.trial or {}
            return (trial.get("run"), trial.get("turn")) == (asked.run, asked.turn)

        return self._wait(is_answered).trial or {}

    def _wait(self, condition: Callable[[Status], bool]) -> Status:
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            if (status := self._heartbeat.read()) and condition(status):
                return status
            time.sleep(0.05)
        raise GraftError(f"The server of {self.path} has not answered within {_WAIT_SECONDS} s.")


class Tags(Urls):
    """These sides are image tags, which docker compose boots in turn with the settings in .env."""

    kind = "image tag"
    restarts = True

    def __init__(self, url: str | None) -> None:
        self.url, self._container = url, ""
        self._service: Service | None = None

    def __enter__(self) -> "Tags":
        if docker("compose", "ps", "--quiet", "vllm"):
            raise GraftError("Comparing tags restarts the server. Run `docker compose stop` first.")
        if self.url and remote.ask(self.url):
            raise GraftError(
                f"{Address.of(self.url)} already answers, so it is not the server of these tags."
            )
        self._service = Service()
        return self

    def __exit__(self, *error: object) -> None:
        if self._service:
            self._service.close()

    def check(self, side: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,127}", side, re.ASCII):
            shown = without_secrets(side)[:80]
            raise GraftError(f"{shown!r} is not a URL, a control setting or an image tag.")
        if not docker("images", "--quiet", f"graft:{side}"):
            raise GraftError(f"There is no image graft:{side}. Run `make image TAG={side}`.")

    def activate(self, side: str) -> str:
        self._service = self._service or Service()
        try:
            self._service.start(side)
        except GraftError as error:
            with contextlib.suppress(GraftError):
                error = GraftError(f"{error}\n{docker('compose', 'logs', '--tail', '20', 'vllm')}")
            raise error from None
        self._container = docker("compose", "ps", "--quiet", "vllm")
        if self.url:
            return self.url
        return f"http://{docker('compose', 'port', 'vllm', '8000').replace('0.0.0.0', '127.0.0.1')}"

    def confirm(self) -> None:
        # A container that has stopped shows as failed requests.
        if docker("compose", "ps", "--quiet", "vllm") not in ("", self._container):
            raise GraftError("The run is void, since something else replaced the container.")


def kind_of(side: str) -> type[Urls]:
    if "://" in side:
        return Urls
    is_setting = re.search(r"[\s=]", side) or side.lower() in ("off", "chain", "reset", "current")
    return Controls if is_setting else Tags
