"""`graft ctl`."""

import argparse
import os
from pathlib import Path
from typing import Any

from graft.control.parser import parse
from graft.control.status import Status, write_atomically
from graft.control.writer import as_lines, merged, parse_words, put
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
    add_control_argument(parser)
    parser.add_argument("--wait", type=float, metavar="SECONDS", default=5, help="%(default)s")


def add_control_argument(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get(variable("control")) or "control/control.yaml"
    parser.add_argument("--control", type=Path, metavar="FILE", default=default, help="%(default)s")


def run(args: argparse.Namespace) -> int:
    path, request = args.control.expanduser(), " ".join(args.words)
    if not path.parent.is_dir():
        raise GraftError(
            f"There is no folder {path.parent}. Name the server's file with --control."
        )
    if not request:
        return _show(path)
    content = None
    if request.lower() != "reset":
        try:
            changes = parse_words(request)
        except GraftError as error:
            raise GraftError(f"{request[:80]!r} was not written. {error}") from None
        content = merged(_current_values(path), changes)
    if (status := put(path, content, args.wait)) is None:
        print(f"{path} was changed, but no server has taken it within {args.wait:g} s.")
        return NOT_TAKEN
    print(f"The server has taken it. In effect: {_in_effect(status)}")
    return 0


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
    print(f"In effect: {_in_effect(status)}")
    if status.error:
        print(f"The server refused the file. {status.error}")
    return 0
