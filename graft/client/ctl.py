"""`graft ctl`: shows or changes a running server's settings, through its control file."""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

from graft.client import faults, lease, remote
from graft.client.address import DEFAULT_URL
from graft.client.writer import Listener, as_lines, held, merged, overlaid, parse_words
from graft.control.parser import parse, settings_of
from graft.control.salvage import readable, refusal, usable
from graft.control.status import Status, digest_of, write_atomically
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
    parser.add_argument(
        "--url", default=DEFAULT_URL, help="asked if no server answers in the folder (%(default)s)"
    )
    parser.add_argument("--force", action="store_true", help="end a run of ab or tune, if need be")


def add_control_argument(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get(variable("control")) or "control/control.yaml"
    parser.add_argument("--control", type=Path, metavar="FILE", default=default, help="%(default)s")


def run(args: argparse.Namespace) -> int:
    path, request = args.control.expanduser(), " ".join(args.words)
    url, force = getattr(args, "url", None), getattr(args, "force", False)
    listen: Listener = functools.partial(Status.read, path)
    # A server that cannot write in its folder answers on /metrics.
    metrics = None if listen() else remote.ask(url)
    if metrics and remote.is_read_only(metrics) and (status := remote.status_in(metrics)):
        theirs = f"The server at {url} follows a control file"
        if not request:
            print(f"{theirs}, in a read-only folder.")
            return _show_status(status)
        if not path.parent.is_dir():
            raise GraftError(f"{theirs}, in a read-only folder. {faults.CHANGE_THE_SOURCE}")
        if status.digest == digest_of(path.read_bytes() if path.is_file() else None):
            listen = functools.partial(_status_at, url)
    if not path.parent.is_dir():
        raise GraftError(
            f"There is no folder {path.parent}. If it was deleted, make it again. "
            "Otherwise name the server's file with --control."
        )
    code = _apply(path, request, args.wait, listen, force) if request else _show(path)
    if code == NOT_TAKEN:
        for cause in faults.causes(path, url):
            print(cause)
    return code


def _status_at(url: str | None) -> Status | None:
    metrics = remote.ask(url)
    return remote.status_in(metrics) if metrics else None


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
        if running and not (force or changes in _OFF_SWITCHES):
            _refuse_during_a_run(path, running)
            running = None
        status = _change(path, changes, seconds, listen)
    if status is None:
        print(f"{path} was changed, but no server has taken it within {seconds:g} s.")
        return NOT_TAKEN
    if running:
        print(f"This has ended the run of {running}.")
    print(f"The server has taken it. In effect: {_in_effect(status)}")
    return 0


def _refuse_during_a_run(path: Path, running: str) -> None:
    # The trial file is out of sight where the server answers only on /metrics.
    if holder := lease.holder_of(path) if Status.read(path) else running:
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
    """The file's values that can stay, and why the others cannot."""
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
    saved = path.with_name(path.name + ".bad")
    try:
        write_atomically(saved, old)
    except OSError as error:  # the change holds all the same
        print(f"The old {path} could not be kept as {saved.name}: {error.strerror}. {fault}")
    else:
        print(f"The old {path} is kept as {saved.name}. {fault}")
    print(f"Its good settings: {', '.join(as_lines(kept)) or 'none'}")


def _in_effect(status: Status) -> str:
    return ", ".join(as_lines(status.values)) or "no settings that can change"


def _show(path: Path) -> int:
    if not path.is_file():
        print(f"{path}: none, so the boot settings hold")
    else:
        try:
            print(f"{path}: {', '.join(as_lines(parse(path.read_bytes())))}")
        except GraftError as error:
            print(f"{path}: {error}")
    status = Status.read(path)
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
