"""Greedy tokens a step on agent-like turns, with and without --memory. Needs no GPU.

The turns are made up here: one system prompt with tool schemas, and tasks that call for JSON.
"""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path

from graft import emulator
from graft.settings import variable
from scripts.lib.timed_engine import TimedEngine

TOOLS = {"get_weather": ["city", "unit"], "send_email": ["to", "subject", "body"]}
SYSTEM = f"You call tools. Answer only in JSON. Tools and their arguments: {json.dumps(TOOLS)}"
TASKS = (
    "Write the JSON call for the weather in {city}.",
    "Write the JSON call that emails {name} about the meeting.",
    "Write a JSON record of {name}, who lives in {city}.",
    "Write a JSON error report: the server in {city} is down.",
)
# No prompt comes twice.
ROUNDS = (("Ann", "Paris"), ("Raj", "Tokyo"), ("Mia", "Cairo"))
MODES = ("memory", "no memory", "suffix")


def turns(name: str, city: str) -> list[list[dict[str, str]]]:
    system = {"role": "system", "content": SYSTEM}
    return [[system, {"role": "user", "content": t.format(name=name, city=city)}] for t in TASKS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--nodes", type=int, default=15, help="and suffix decoding's drafts")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    print(f"Tokens a step in each of {len(ROUNDS)} rounds of {len(TASKS)} requests")
    for mode in args.modes:
        arguments = {"model": args.model, "max_model_len": 256, "max_num_seqs": len(TASKS)}
        settings = {"tree": "best-first", "nodes": args.nodes, "memory": 65536 * (mode == "memory")}
        if mode == "suffix":
            chain = {"method": "suffix", "num_speculative_tokens": args.nodes}
            arguments["speculative_config"], settings = chain, {}
        variables = {variable(key): str(value) for key, value in settings.items()}
        variables |= emulator.ENVIRONMENT if emulator.needed() else {}
        print(f"{mode:<12}", end="")
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(TimedEngine(arguments, variables, Path(folder, "log"))) as engine,
        ):
            engine.boot()
            for each in ROUNDS:
                result = engine.serve(turns(*each), len(TASKS), len(TASKS), 0, args.tokens)
                print(f"{result['tokens a step']:6.2f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
