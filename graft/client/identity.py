"""Checks that a URL and a control file belong to one server."""

import sys
import time
from pathlib import Path

from graft.client import remote
from graft.control.status import HEARTBEAT_SECONDS, Status
from graft.errors import GraftError

_ASK_SECONDS = 30


def require_same(control: Path, url: str, *, or_silent: bool = False) -> None:
    """With `or_silent`, a URL that gives no metrics just now passes."""
    # Engines on other machines may write the same status file in turn, each under its own name.
    here: set[str | None] = set()
    there: set[str] = set()
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        try:
            metrics = remote.fetch(url, _ASK_SECONDS)
        except GraftError as error:
            if or_silent:
                return
            if not remote.serves_a_model(url):
                raise GraftError(
                    f"--url must be the address of the server that watches {control}. {error}"
                ) from None
            print(
                f"WARNING: {url} hides its /metrics, so nothing shows that it is the server that "
                f"watches {control}. If it is another, the verdict means nothing.",
                file=sys.stderr,
            )
            return
        there |= metrics.by("graft:control_server", "id").keys()
        here |= {status.server} if (status := Status.read(control)) else set()
        if here & there:
            return
        if "control" not in metrics.settings():
            break
        deadline = deadline or time.monotonic() + HEARTBEAT_SECONDS
        time.sleep(0.2)
    own = "its own" if "control" in metrics.settings() else "no file"
    raise GraftError(
        f"The server at {url} is not the one that watches {control}: it watches "
        f"{own}. Give the --url and --control of one server."
    )
