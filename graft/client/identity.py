"""Check that a URL and a control file belong to one server."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from graft.client import remote
from graft.client.address import Address
from graft.control import probe
from graft.control.heartbeat import Heartbeat
from graft.control.status import HEARTBEAT_SECONDS
from graft.errors import GraftError

_ASK_SECONDS = 30


def require_same(heartbeat: Heartbeat, url: str, *, or_silent: bool = False) -> None:
    """Raise unless this server watches the file. With `or_silent`, one with no metrics passes."""
    address, control = Address.of(url), heartbeat.control
    # Engines on other machines may write the same status file in turn, each under its own name.
    here: set[str] = set()
    there: set[str] = set()
    for _ in _tries():
        try:
            metrics = remote.fetch(url, _ASK_SECONDS)
        except GraftError as error:
            if or_silent:
                return
            raise GraftError(
                f"Nothing shows that {address} is the server that watches {control}. "
                f"Give a --url at which that server's /metrics answers. {error}"
            ) from None
        there |= metrics.by("graft:control_server", "id").keys()
        here |= {status.server} if (status := heartbeat.read()) else set()
        if here & there:
            return
        if "control" not in metrics.settings():
            break
    why = "it watches its own" if "control" in metrics.settings() else "it watches no file"
    raise GraftError(
        f"The server at {address} is not the one that watches {control}: "
        f"{remote.folder_fault(metrics) or why}. Give the --url and --control of one server."
    )


def sees_folder(control: Path, url: str) -> bool:
    """Return whether the server's /metrics show a probe that we put beside the control file."""
    with contextlib.suppress(OSError), probe.placed(control) as name:
        for _ in _tries():
            if (metrics := remote.ask(url)) and name in metrics.by("graft:control_probe", "id"):
                return True
    return False


def _tries() -> Iterator[None]:
    """Yield until every engine has written its status, counting from the first try's end."""
    yield
    deadline = time.monotonic() + 1.5 * HEARTBEAT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        yield
