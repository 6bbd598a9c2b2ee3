"""Truncation and `--nodes auto` beside stock vLLM and its adaptive verification. Needs 70 GiB.

The models have Qwen3-30B-A3B's shape and random weights. Their acceptance is replayed from a
--trunc-log of a real pair, at depth 15. One engine fits at a time.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from graft import cli
from graft.launch.drafter import speculative_config
from scripts.lib import rounds
from scripts.lib.replay import LOG_VARIABLE, read_log
from scripts.lib.shapes import QWEN3_30B_A3B, QWEN3_30B_A3B_DFLASH, write_config
from scripts.lib.stock import stock_environment
from scripts.lib.timed_engine import TimedEngine

# With `off` first, the estimator has learnt before the first cut.
CUTS = ["off", "live 7", "tau 0.1", "tau 0.2", "tau 0.3", "tau 0.5"]
_RIVALS = ("trunc", "auto", "adaptive")


class Table:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.stock: dict[int, tuple[float, float]] = {}
        print(f"Medians of {args.rounds} rounds. Ratios are to stock.")
        print(f"{'':<10}batch  drafts      ms  tokens a step  step cost  tokens a second")

    def add(self, name: str, engine: TimedEngine) -> None:
        for batch in self.args.batch:
            context, tokens = self.args.context[0], max(100, 400 // batch)
            runs = [engine.measure(batch, context, tokens) for _ in range(self.args.rounds)]
            ms = statistics.median(run["ms"] for run in runs)
            drafts = statistics.mean(run["drafts"] for run in runs)
            gained = statistics.harmonic_mean([run["gained"] for run in runs])
            stock_ms, stock_gained = self.stock.setdefault(batch, (ms, gained))
            cost = ms / stock_ms
            print(
                f"{name:<10}{batch:>5}{drafts:>8.1f}{ms:>8.2f}{gained:>15.2f}{cost:>11.3f}"
                f"{gained / stock_gained / cost:>17.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a --trunc-log, recorded with --trunc 0")
    parser.add_argument("--engines", nargs="+", choices=_RIVALS, default=_RIVALS, help="but stock")
    rounds.add_arguments(parser, context=[1024])
    args = parser.parse_args()
    if read_log(args.log)[1].shape[1] != 15:
        parser.error(f"{args.log} must be of a drafter of depth 15.")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_config(folder / "target", QWEN3_30B_A3B)
        chain = speculative_config(
            model, write_config(folder / "drafter", QWEN3_30B_A3B_DFLASH), None
        )
        common = rounds.common_arguments(args) | {
            "model": model,
            "moe_backend": "triton",
            "worker_extension_cls": "scripts.lib.replay.Replay",
        }
        stock, control = stock_environment(folder), str(folder / "control.yaml")
        # The mode that a server with trees takes by default.
        graphs = {"mode": 0, "cudagraph_mode": "FULL"}
        adaptive = chain | {"enable_adaptive_verification": True}
        setups: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
            "stock": ({}, stock),
            "trunc": ({}, {"GRAFT_TRUNC": "0", "GRAFT_CONTROL": control}),
            "auto": (
                {"compilation_config": graphs},
                {"GRAFT_TREE": "best-first", "GRAFT_MAX_NODES": "15"},
            ),
            "adaptive": ({"speculative_config": adaptive}, stock),
        }
        engines = {}
        for name in ("stock", *args.engines):
            changes, variables = setups[name]
            arguments = common | {"speculative_config": chain} | changes
            engine = TimedEngine(
                arguments, variables | {LOG_VARIABLE: str(args.log)}, folder / name
            )
            engines[name] = stack.enter_context(closing(engine))

        table = Table(args)
        for name, engine in engines.items():
            engine.boot()
            engine.call_worker("start_replay")
            for batch in args.batch:
                engine.measure(batch, args.context[0])
            if name == "trunc":
                for cut in CUTS:
                    assert cli.main(["ctl", "--control", control, cut]) == 0
                    table.add(cut, engine)
                print("Experts touched, by rows:", engine.call_worker("experts_touched"))
            else:
                table.add(name, engine)
            engine.close()


if __name__ == "__main__":
    main()
