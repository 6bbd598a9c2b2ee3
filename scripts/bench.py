"""Trees beside stock vLLM: prints the tables, saves them as JSON, and plots the throughput.

The main section, serving, compares real servers under load, and needs --model and --drafter. With
neither, the rest run Qwen3-8B's shape on random weights, whose drafts are never accepted.
The gains alone need no GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tabulate import tabulate

from graft import emulator
from graft.client import prompts
from graft.client.ab import out
from graft.errors import GraftError
from scripts.lib import bench_plot, bench_tables, serving
from scripts.lib.bench_engines import Fleet, Workload
from scripts.lib.servers import Launcher
from scripts.lib.shapes import QWEN3_8B, QWEN3_8B_DFLASH, write_config

VERSION = 1
SECTIONS = ("kernels", "steps", "throughput", "gains", "serving", "start-up")
_ON_SERVERS = {"serving", "start-up"}
# Of the sections that run engines. The serving section has defaults of its own.
_DEFAULTS = {"prompts": prompts.BUILT_IN, "tokens": 96, "kv_gib": 3}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--drafter")
    parser.add_argument("--depth", type=int, help="default: from the drafter's config")
    parser.add_argument("--prompts", nargs="+", help="files, chat or edit")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--tokens", type=int, help="for each prompt (default: 96; serving: 192)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--together", type=int, default=1, help="engines on the GPU at once")
    parser.add_argument("--kv-gib", type=float, help="each KV cache (default: 3; serving: 12)")
    parser.add_argument("--out", type=Path, default=Path("results"))
    serving.add_arguments(parser)
    args = parser.parse_args(argv)
    args.given = {name: value for name in _DEFAULTS if (value := getattr(args, name)) is not None}
    vars(args).update(_DEFAULTS | args.given)
    if bool(args.model) != bool(args.drafter):
        parser.error("give both --model and --drafter, or neither")
    if min(*args.concurrency, *args.users, args.tokens, args.rounds, args.together) < 1:
        parser.error("--concurrency, --users, --tokens, --rounds and --together are at least 1")
    if not (args.seconds > 0 and args.ramp >= 0):
        parser.error("--seconds is over 0, and --ramp at least 0")
    args.sections = args.sections or (SECTIONS if args.model else SECTIONS[:3])
    if _ON_SERVERS & {*args.sections} and not args.model:
        parser.error("the serving and start-up sections need --model and --drafter")
    if emulator.needed() and ({*args.sections} - _ON_SERVERS - {"gains"} or not args.model):
        parser.error("with no GPU, give --model, --drafter and --sections gains")
    return args


def measure(args: argparse.Namespace, folder: Path) -> dict[str, list[dict[str, Any]]]:
    tables: dict[str, list[dict[str, Any]]] = {}
    if _ON_SERVERS & {*args.sections}:
        launcher = Launcher(args, folder)
        tables |= serving.compare(args, launcher) if "serving" in args.sections else {}
        tables |= serving.start_up_costs(launcher) if "start-up" in args.sections else {}
    if {*args.sections} <= _ON_SERVERS:
        return tables
    sets = {Path(source).name: prompts.load(source) for source in args.prompts}
    if "kernels" in args.sections:
        command = [sys.executable, "-m", "scripts.tree_kernels"]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        tables |= json.loads(output.splitlines()[-1])
    model = args.model or write_config(folder / "target", QWEN3_8B)
    drafter = args.drafter or write_config(folder / "drafter", QWEN3_8B_DFLASH)
    samples = Fleet(model, drafter, args, folder).run(Workload(args, sets))
    return tables | bench_tables.summarise(samples)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    out.require_writable(args.out)
    with tempfile.TemporaryDirectory() as folder:
        tables = measure(args, Path(folder))
    results = {
        "version": VERSION,
        "model": args.model or "Qwen3-8B's shape, random weights",
        "drafter": args.drafter,
        "emulated": emulator.needed(),
        "rounds": args.rounds,
        "tables": tables,
    }
    for title, rows in tables.items():
        print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.5g')}")
    (saved,) = out.save(args.out, {".json": f"{json.dumps(results, indent=1)}\n".encode()}, "bench")
    print(f"\nSaved as {saved}.")
    if rows := tables.get(bench_tables.THROUGHPUT, []):
        plot = saved.with_name(f"{saved.stem.replace('bench', 'throughput')}.svg")
        bench_plot.draw(rows, results["model"], plot)


if __name__ == "__main__":
    try:
        main()
    except (GraftError, OSError) as error:
        sys.exit(f"bench: {error}")
