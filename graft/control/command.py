"""`graft ctl`."""

import argparse
import os
import re
import time
import uuid
from pathlib import Path
from typing import Any

from graft.control.parser import parse
from graft.control.status import Status, digest_of, write_atomically
from graft.errors import GraftError
from graft.settings import variable

NOT_TAKEN = 3  # the exit code when no server answers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="SETTING",
        help="tau 0.3 | live 4 | off | uncut_every 8 | nodes 31 | nodes auto | max_nodes 15 | "
        "reset; with none, show the settings",
    )
    default = os.environ.get(variable("control")) or "control/control.yaml"
    parser.add_argument("--control", type=Path, metavar="FILE", default=default, help="%(default)s")
    parser.add_argument("--wait", type=float, metavar="SECONDS", default=5, help="%(default)s")


def run(args: argparse.Namespace) -> int:
    path, request = args.control.expanduser(), " ".join(args.words)
    if not path.parent.is_dir():
        raise GraftError(
            f"There is no folder {path.parent}. Name the server's file with --control."
        )
    if not request:
        return _show(path)
    if request.lower() == "reset":
        path.unlink(missing_ok=True)
        return _await_server(path, None, args.wait)

    try:
        changes = parse(
            re.sub(r" (?=tau|live|uncut|nodes|max)", "\n", request.lower()).encode(errors="replace")
        )
    except GraftError as error:
        raise GraftError(f"{request[:80]!r} was not written. {error}") from None
    kept = _current_values(path)
    if changes.keys() & {"tau", "live"}:
        kept = {key: value for key, value in kept.items() if key not in ("tau", "live")}
    # The mark tells the server's answer to this write from one to an earlier, equal file.
    lines = [f"# graft ctl {uuid.uuid4().hex[:8]}", *_lines(kept | changes)]
    content = "".join(f"{line}\n" for line in lines).encode()
    write_atomically(path, content)
    return _await_server(path, digest_of(content), args.wait)


def _current_values(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return parse(path.read_bytes())
    except GraftError as error:
        saved = path.with_name(path.name + ".bad")
        write_atomically(saved, path.read_bytes())
        print(f"The old {path} is kept as {saved.name}. {error}")
        return {}


def _lines(values: dict[str, Any]) -> list[str]:
    return [f"{key}: {value}" for key, value in values.items()]


def _in_effect(status: Status) -> str:
    return ", ".join(_lines(status.values)) or "no settings that can change"


def _show(path: Path) -> int:
    if not path.is_file():
        print(f"{path}: none, so the boot settings hold")
    else:
        try:
            print(f"{path}: {', '.join(_lines(parse(path.read_bytes())))}")
        except GraftError as error:
            print(f"{path}: {error}")
    status = Status.read(path)
    if status is None:
        print("No server is watching it.")
        return NOT_TAKEN
    print(f"In effect: {_in_effect(status)}")
    if status.error:
        print(f"The server refused the file. {status.error}")
    return 0


def _await_server(path: Path, digest: str | None, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while (status := Status.read(path)) is None or status.digest != digest:
        if time.monotonic() >= deadline:
            print(f"{path} was changed, but no server has taken it within {seconds:g} s.")
            return NOT_TAKEN
        time.sleep(0.05)
    if status.error:
        raise GraftError(f"The server refused {path}. {status.error}")
    print(f"The server has taken it. In effect: {_in_effect(status)}")
    return 0
