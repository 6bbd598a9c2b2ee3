"""Greedy tokens a step on an agent's conversations, for graft and stock vLLM. Needs no GPU."""

import argparse
import random
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from graft import emulator
from graft.launch.drafter import speculative_config
from graft.settings import variable
from scripts.lib import agent
from scripts.lib.timed_engine import TimedEngine

MODES = ("chain", "suffix", "tree", "memory")


def boot(args: argparse.Namespace, mode: str, log: Path) -> TimedEngine:
    arguments: dict[str, Any] = {"model": args.model, "max_model_len": 512, "max_num_seqs": 5}
    if mode == "suffix":
        arguments["speculative_config"] = {"method": mode, "num_speculative_tokens": args.nodes}
    elif args.drafter != "none":
        arguments["speculative_config"] = speculative_config(args.model, args.drafter, args.depth)
    settings = {"tree": "best-first", "nodes": args.nodes, "memory": 65536 * (mode == "memory")}
    variables = {variable(name): str(value) for name, value in settings.items()}
    variables = variables if mode in ("tree", "memory") else {}
    engine = TimedEngine(
        arguments, variables | (emulator.ENVIRONMENT if emulator.needed() else {}), log
    )
    engine.boot()
    return engine


def measure(engine: TimedEngine, args: argparse.Namespace) -> dict[str, float]:
    """One conversation after another, so that each can draw on the answers of those before."""
    chance, results = random.Random(0), []
    for _ in range(args.conversations):
        turns = agent.conversation(chance)
        for is_bound in (True, False):
            some = [turn._asdict() for turn in turns if bool(turn.schema) == is_bound]
            results.append(engine.serve(some, len(some), len(some), 0, args.tokens))
    return {
        name: sum(each["tokens a step"] * each["steps"] for each in part)
        / max(1, sum(each["steps"] for each in part))
        for name, part in {"under a schema": results[::2], "all turns": results}.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or none")
    parser.add_argument("--depth", type=int, help="default: from the drafter's config")
    parser.add_argument("--nodes", type=int, default=31, help="and suffix decoding's drafts")
    parser.add_argument("--conversations", type=int, default=3, help="of five turns each")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer, at most")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    for mode in args.modes:
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(boot(args, mode, Path(folder, "log"))) as engine,
        ):
            gains = (f"{name} {gain:.2f}" for name, gain in measure(engine, args).items())
            print(f"{mode}: {', '.join(gains)}", flush=True)


if __name__ == "__main__":
    main()
