"""Explains why a server has not written its status beside the control file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from graft.client import remote
from graft.client.address import Address
from graft.control.folder import WRITABLE, state_of

if TYPE_CHECKING:
    from graft.client.api import Metrics

CHANGE_THE_SOURCE = (
    "If it is a ConfigMap, run `kubectl edit configmap NAME`, and the server will follow. "
    "Otherwise change the file from where its folder can be written in."
)


def of_server(metrics: Metrics) -> str | None:
    """What is wrong with the folder as the server sees it, through its mounts and as its user."""
    for state in metrics.by("graft:control_folder", "state").keys() - {WRITABLE}:
        return f"the control file's folder is {state} for the server"
    return None


def causes(path: Path, url: str) -> list[str]:
    found = []
    if (state := state_of(path.parent)) != WRITABLE:
        found.append(f"The folder {path.parent} is {state}.")
    if (metrics := remote.ask(url)) and (fault := of_server(metrics)):
        found.append(f"A server at {Address.of(url)} cannot answer: {fault}.")
        if remote.is_read_only(metrics):
            found.append(CHANGE_THE_SOURCE)
    return found
