"""Read a server's control status from its /metrics, in place of the status file."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING, Any

from graft.control.folder import READ_ONLY, WRITABLE
from graft.control.status import Status
from graft.errors import GraftError
from graft.settings import CHAIN

if TYPE_CHECKING:
    from graft.client.api import Metrics

_ASK_SECONDS = 3


def fetch(url: str, seconds: float) -> Metrics:
    from graft.client.api import Api  # slow to import

    async def scrape() -> Metrics:
        async with Api(url) as api:
            return await api.metrics_within(seconds)

    return asyncio.run(scrape())


def ask(url: str) -> Metrics | None:
    """Return the server's metrics, or None if nothing answers at once."""
    try:
        return fetch(url, _ASK_SECONDS)
    except GraftError:
        return None


def status_at(url: str) -> Status | None:
    return status_in(metrics) if (metrics := ask(url)) else None


def status_in(metrics: Metrics) -> Status | None:
    """Rebuild the status, if the metrics show one. It lacks `boot`, and a trial's details."""
    if not (files := metrics.labels("graft:control_file")):
        return None
    numbers = metrics.by("graft:control_value", "name")
    values: dict[str, Any] = {k: v if k == "tau" else int(v) for k, v in numbers.items()}
    if "uncut_every" in values:
        values = {"tau": "auto"} | values
    if "max_nodes" in values:
        nodes = CHAIN if values.pop(CHAIN, None) else values.pop("nodes", "auto")
        values |= {"nodes": nodes, "max_nodes": values.pop("max_nodes")}
    holder = next(iter(metrics.by("graft:control_trial", "holder")), None)
    return Status(
        values,
        digest=files[0]["digest"] or None,
        error=files[0]["error"] or None,
        refusals=int(metrics.total("graft:control_refusals_total")),
        server=next(iter(metrics.by("graft:control_server", "id")), ""),
        trial={"holder": holder} if holder else None,
        time=time.time(),  # the server leaves a stale status out
    )


def is_read_only(metrics: Metrics) -> bool:
    """Return whether the control file's folder is read-only for the server."""
    return READ_ONLY in metrics.by("graft:control_folder", "state")


def folder_fault(metrics: Metrics) -> str | None:
    """Say what is wrong with the folder as the server sees it, through its own mounts and user."""
    for state in metrics.by("graft:control_folder", "state").keys() - {WRITABLE}:
        return f"the control file's folder is {state} for the server"
    return None
