"""`graft tune` sweeps the control settings on a live server, and keeps the best if it wins."""

from __future__ import annotations

import argparse
import statistics
from typing import TYPE_CHECKING, Any

from graft.client.ab import options
from graft.client.ab.command import OUTPUTS_DIFFER, REQUESTS_FAILED, exit_code
from graft.client.ab.sides import Controls
from graft.client.writer import ReadOnlyError
from graft.errors import GraftError
from graft.settings import NODE_SIZES

if TYPE_CHECKING:
    from graft.client.ab.comparison import Rounds

_TAUS = ("0", "0.1", "0.2", "0.3", "0.4", "0.5", "auto")
_FEWEST_NODES = 3
_SWEEP_ROUNDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tau", nargs="+", help=f"to try (default: {' '.join(_TAUS)})")
    parser.add_argument("--nodes", nargs="+", help="to try (default: auto, and each size from 3)")
    options.add_arguments(parser)


def sweeps(args: argparse.Namespace, in_effect: dict[str, Any]) -> list[list[str]]:
    """List the values to try for each setting: those asked for, or else all that apply."""
    nodes, taus = args.nodes, args.tau
    if not (nodes or taus):
        if most := in_effect.get("max_nodes"):
            nodes = ["auto", *(size for size in NODE_SIZES if _FEWEST_NODES <= size <= most)]
        taus = _TAUS if in_effect.keys() & {"tau", "live"} else None
    if not (nodes or taus):
        raise GraftError("There is nothing to tune. Start the server with --trunc or --nodes auto.")
    named = {"nodes": nodes, "tau": taus}.items()
    return [
        [f"{name} {value}" for value in dict.fromkeys(values)] for name, values in named if values
    ]


def run(args: argparse.Namespace) -> int:
    options.prepare(args)
    from graft.client.ab import report  # slow to import
    from graft.client.ab.comparison import Rounds

    controls = Controls(args.control.expanduser(), args.url or options.DEFAULT_URL, "tune")
    plan, rounds, best = sweeps(args, controls.in_effect), Rounds(controls, args), ""
    with controls:
        for setting in (each for sweep in plan for each in sweep):
            controls.check(setting)
        tried: dict[str, float] = {}
        for sweep in plan:
            speeds = _speeds(rounds, [f"{best} {each}".strip() for each in sweep])
            best, tried = max(speeds, key=speeds.__getitem__), tried | speeds
        # The winner is measured again, since the best of many noisy figures is biased upwards.
        results = rounds.compare("current", best) | {"sweep": tried}
        code = exit_code(results, require_faster=True)
        try:
            report.write(results, args.out)
        except GraftError:  # The results could not be saved, but the verdict holds.
            print(_outcome(controls, best, code))
            raise
        print(_outcome(controls, best, code))
    return code if code in (OUTPUTS_DIFFER, REQUESTS_FAILED) else 0


def _outcome(controls: Controls, best: str, code: int) -> str:
    if code:
        return f"{controls.path} is as it was."
    try:
        controls.keep(best)
    except ReadOnlyError as error:
        return f"The best is: {best}\n{error}"
    return f"{controls.path} now has: {best}"


def _speeds(rounds: Rounds, settings: list[str]) -> dict[str, float]:
    """Measure each setting's geometric mean speed over the loads. A failed request makes it 0."""
    from tabulate import tabulate

    from graft.client.ab.verdict import speed_figure

    results, speeds, rows = rounds.run(settings, _SWEEP_ROUNDS), {}, []
    for side, setting in enumerate(settings):
        own = [each for each in results if each["side"] == side]
        failed = sum(len(each["errors"]) for each in own)
        figures = (each[speed_figure(each)] for each in own)
        speeds[setting] = 0 if failed else statistics.geometric_mean(figures)
        rows.append((setting, speeds[setting], failed))
    print(tabulate(rows, ["setting", "tokens a second", "failed"], floatfmt=",.2f"), end="\n\n")
    return speeds
