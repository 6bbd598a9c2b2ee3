"""Greedy tokens a step for each builder, at one depth and equal nodes. Needs no GPU."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from graft import emulator
from graft.client import prompts
from graft.launch.drafter import speculative_config
from graft.settings import variable
from scripts.lib.timed_engine import TimedEngine

BUILDERS: dict[str, dict[str, object]] = {
    "chain": {},
    "star": {"tree": "star"},
    "branches": {"tree": "branches"},
    "best-first": {"tree": "best-first", "scores": "drafter"},
    "tuned": {"tree": "best-first"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", default="chat")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--builders", nargs="+", choices=BUILDERS, default=[*BUILDERS])
    args = parser.parse_args()
    some, size = prompts.load(args.prompts), {"width": args.width, "nodes": args.depth * args.width}
    arguments = {
        "model": args.model,
        "speculative_config": speculative_config(args.model, args.drafter, args.depth),
        "max_model_len": 2048,
        "max_num_seqs": 16,
    }
    for name in args.builders:
        settings = BUILDERS[name] and BUILDERS[name] | size
        variables = {variable(key): str(value) for key, value in settings.items()}
        variables |= emulator.ENVIRONMENT if emulator.needed() else {}
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(TimedEngine(arguments, variables, Path(folder, "log"))) as engine,
        ):
            engine.boot()
            result = engine.serve(some, len(some), len(some), 0, args.tokens)
        print(f"{name:<12}{result['tokens a step']:.2f}", flush=True)


if __name__ == "__main__":
    main()
