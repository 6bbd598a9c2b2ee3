"""Explains why a server has not written its status beside the control file."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from graft.control.folder import WRITABLE, state_of
from graft.errors import GraftError

if TYPE_CHECKING:
    from graft.client.api import Metrics

_ASK_SECONDS = 3


def of_server(metrics: Metrics) -> str | None:
    """What is wrong with the folder as the server sees it, through its mounts and as its user."""
    for state in metrics.by("graft:control_folder", "state").keys() - {WRITABLE}:
        return f"the folder of {metrics.settings().get('control')} is {state} for the server"
    return None


def causes(path: Path, url: str | None) -> list[str]:
    found = []
    if (state := state_of(path.parent)) != WRITABLE:
        found.append(f"The folder {path.parent} is {state}.")
    if url and (fault := asyncio.run(_ask(url))):
        found.append(f"A server at {url} cannot answer: {fault}.")
    return found


async def _ask(url: str) -> str | None:
    from graft.client.api import Api

    try:
        async with asyncio.timeout(_ASK_SECONDS), Api(url) as api:
            return of_server(await api.metrics())
    except (GraftError, TimeoutError):  # no server there, which is what `ctl` has already said
        return None
