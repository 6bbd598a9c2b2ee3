"""`graft ctl` shows or changes a running server's settings, through its control file."""

import argparse
import functools
import itertools
import os
from pathlib import Path
from typing import Any

from graft.client import identity, lease, remote
from graft.client.address import DEFAULT_URL, Address
from graft.client.writer import (
    CHANGE_THE_SOURCE,
    Listener,
    as_lines,
    held,
    merged,
    overlaid,
    parse_words,
)
from graft.control.folder import WRITABLE, state_of
from graft.control.heartbeat import Heartbeat
from graft.control.parser import parse, settings_of
from graft.control.salvage import readable, refusal, usable
from graft.control.status import Status, write_atomically
from graft.errors import GraftError
from graft.settings import variable

NOT_TAKEN = 3  # the exit code when no server answers
_OFF_SWITCHES = ({"tau": 0}, {"nodes": 0}, {"max_nodes": 0}, {"tau": 0, "nodes": 0})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="SETTING",
        help="tau 0.3 | live 4 | off | uncut_every 8 | nodes 31 | nodes auto | max_nodes 15 | "
        "chain | reset; with none, show the settings",
    )
    add_control_argument(parser)
    parser.add_argument("--wait", type=float, metavar="SECONDS", default=5, help="%(default)s")
    parser.add_argument("--url", help="of the server; nothing changes unless it watches FILE")
    parser.add_argument("--force", action="store_true", help="end a run of ab or tune, if need be")


def add_control_argument(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get(variable("control")) or "control/control.yaml"
    parser.add_argument("--control", type=Path, metavar="FILE", default=default, help="%(default)s")


def run(args: argparse.Namespace) -> int:
    path, request = args.control.expanduser(), " ".join(args.words)
    heartbeat, url = Heartbeat(path), args.url or DEFAULT_URL
    Address.of(url)  # This refuses a malformed URL.
    heartbeat.find()
    if request:
        listen = _listener(heartbeat, url, is_named=bool(args.url))
        code = _apply(path, request, args.wait, listen, args.force)
    else:
        code = _show(heartbeat, url, is_named=bool(args.url))
    if code == NOT_TAKEN:
        _explain_silence(path, url)
    return code


def _explain_silence(path: Path, url: str) -> None:
    if (state := state_of(path.parent)) != WRITABLE:
        print(f"The folder {path.parent} is {state}.")
    if (metrics := remote.ask(url)) and (fault := remote.folder_fault(metrics)):
        print(f"A server at {Address.of(url)} cannot answer: {fault}.")
        if remote.is_read_only(metrics):
            print(CHANGE_THE_SOURCE)


def _listener(heartbeat: Heartbeat, url: str, is_named: bool) -> Listener:
    """Choose where to read the server's answer. A server that --url names must watch the file."""
    path = heartbeat.control
    # A server that cannot write in its folder answers on /metrics.
    metrics = None if heartbeat.read() else remote.ask(url)
    is_read_only = metrics and remote.is_read_only(metrics) and remote.status_in(metrics)
    if is_read_only and (state := state_of(path.parent)) != WRITABLE:
        raise GraftError(
            f"The server at {Address.of(url)} follows a control file in a read-only folder, and "
            f"here {path.parent} is {state}. {CHANGE_THE_SOURCE}"
        )
    _require_folder(path)
    if is_read_only and identity.sees_folder(path, url):
        return functools.partial(remote.status_at, url)
    if is_named:
        identity.require_same(heartbeat, url)
    return heartbeat.read


def _require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise GraftError(
            f"There is no folder {path.parent}. If it was deleted, make it again. "
            "Otherwise name the server's file with --control."
        )


def _apply(path: Path, request: str, seconds: float, listen: Listener, force: bool) -> int:
    before = listen()
    running = before.trial["holder"] if before and before.trial else None
    if request.lower() == "reset":
        lease.revoke(path)  # with no file to delete, the server would see no change
        with held(path, listen) as file:
            status = file.put(None, seconds)
    else:
        try:
            changes = parse_words(request)
        except GraftError as error:
            raise GraftError(f"{request[:80]!r} was not written. {error}") from None
        if before and running and not (force or changes in _OFF_SWITCHES):
            _refuse_during_a_run(path, running, before)
            running = None
        status = _change(path, changes, seconds, listen)
    if status is None:
        print(f"{path} was changed, but no server has taken it within {seconds:g} s.")
        return NOT_TAKEN
    if running:
        print(f"This has ended the run of {running}.")
    print(f"The server has taken it. In effect: {_in_effect(status)}")
    return 0


def _refuse_during_a_run(path: Path, running: str, server: Status) -> None:
    # The trial file is out of sight where the server answers only on /metrics.
    is_in_sight = (local := Status.read(path)) and local.server == server.server
    if holder := lease.holder_of(path) if is_in_sight else running:
        raise GraftError(
            f"{lease.in_use(holder)} `off`, `nodes 0`, `reset` and any change with --force "
            "end the run at once."
        )


def _change(path: Path, changes: dict[str, Any], seconds: float, listen: Listener) -> Status | None:
    with held(path, listen) as file:
        old, server = file.read(), listen()
        kept, fault = ({}, None) if old is None else _good_part(old, changes, server)
        # Do not write what the server is sure to refuse: a kill could leave it in the file.
        boot = settings_of(server.boot) if server and server.boot is not None else None
        if boot and (cause := refusal(boot, overlaid(kept, changes))):
            raise GraftError(f"The server refused the change to {path}. {cause}")
        status = file.put(merged(kept, changes), seconds)
        if old is not None and fault:
            _keep_aside(path, old, fault, kept)
        return status


def _good_part(
    content: bytes, changes: dict[str, Any], server: Status | None
) -> tuple[dict[str, Any], str | None]:
    """Return the file's values that can stay, and the reason why the others cannot."""
    try:
        values, fault = parse(content), None
    except GraftError as error:
        values, fault = readable(content), str(error)
    if server is None:
        return values, fault
    boot = settings_of(server.values if server.boot is None else server.boot)
    if refusal(boot, overlaid(values, changes)) is None:  # the change may be what mends it
        return values, fault
    return usable(boot, values), fault or refusal(boot, values)


def _keep_aside(path: Path, old: bytes, fault: str, kept: dict[str, Any]) -> None:
    names = (f"{path.name}.bad{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    saved = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    try:
        write_atomically(saved, old)
    except OSError as error:  # the change holds all the same
        print(f"The old {path} could not be kept as {saved.name}: {error.strerror}. {fault}")
    else:
        print(f"The old {path} is kept as {saved.name}. {fault}")
    print(f"Its good settings: {', '.join(as_lines(kept)) or 'none'}")


def _in_effect(status: Status) -> str:
    return ", ".join(as_lines(status.values)) or "no settings that can change"


def _show(heartbeat: Heartbeat, url: str, is_named: bool) -> int:
    path, status = heartbeat.control, heartbeat.read()
    metrics = remote.ask(url) if is_named or not status else None
    theirs = remote.status_in(metrics) if metrics else None
    is_ours = status and theirs and status.server == theirs.server
    if metrics and theirs and not is_ours and (is_named or remote.is_read_only(metrics)):
        folder = "a read-only" if remote.is_read_only(metrics) else "another"
        print(f"The server at {Address.of(url)} follows a control file, in {folder} folder.")
        return _show_status(theirs)
    if is_named and status and not is_ours:
        print(f"No server at {Address.of(url)} tells of a control file.")
        return NOT_TAKEN
    _require_folder(path)
    if not path.is_file():
        print(f"{path}: none, so the boot settings hold")
    else:
        try:
            print(f"{path}: {', '.join(as_lines(parse(path.read_bytes())))}")
        except GraftError as error:
            print(f"{path}: {error}")
    if status is None:
        print("No server is watching it.")
        return NOT_TAKEN
    return _show_status(status)


def _show_status(status: Status) -> int:
    print(f"In effect: {_in_effect(status)}")
    if status.trial:
        print(f"These are on trial by {status.trial['holder']}.")
    if status.error:
        print(f"The server refused the file. {status.error}")
    return 0
