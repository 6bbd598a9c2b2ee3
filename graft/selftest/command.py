"""The parts run side by side, and then the kernels are timed with the GPU to themselves."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from graft import emulator
from graft.errors import GraftError
from graft.selftest import parts, report

_MOST_AT_ONCE = 6  # processes, each of which takes some of the GPU's memory
_TIMING = "timing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join([*parts.listed(), _TIMING])} (default: all)",
    )


def run(args: argparse.Namespace) -> int:
    if not (parts.ROOT / "tests/probe.py").exists():
        raise GraftError("A wheel has no tests. Run `graft selftest` in the image, or in a clone.")
    listed, has_gpu = parts.listed(), not emulator.needed()
    names = parts.chosen(args.parts, [*listed, _TIMING])
    needs = {name: part.needs for name, part in listed.items()} | {_TIMING: "tree"}
    left_out = {
        name: f"Add `-f compose/{needs[name]}.yaml`."
        for name in names
        if needs[name] and not find_spec(f"graft.experimental.{needs[name]}")
    }
    if _TIMING in names and not has_gpu:
        left_out[_TIMING] = "It needs a GPU."
    tested = [name for name in names if name in listed and name not in left_out]
    workers = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        test = partial(parts.test, folder=Path(folder), has_gpu=has_gpu)
        try:
            running = pool.map(test, [listed[name] for name in tested])
            outcomes = list(tqdm(running, total=len(tested), unit="part", disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
        if _TIMING in names and _TIMING not in left_out:
            outcomes.append(parts.time_kernels(_TIMING, Path(folder)))
    sys.stdout.write(report.describe(outcomes, left_out, has_gpu))
    return 0 if report.has_passed(outcomes) else 1
