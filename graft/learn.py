"""`graft learn` makes a table of successors ahead of time, for `graft serve --successors`."""

import argparse
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from graft import emulator, paths
from graft.client import prompts
from graft.errors import GraftError
from graft.settings import SETTINGS, variable

DEFAULT_TOKENS, MAX_TOKENS = 1_000_000, 4_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag is one of vLLM's engine, such as -tp 2."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("--out", required=True, metavar="TABLE", help="the file to write")
    add(
        "--tokens",
        type=int,
        default=DEFAULT_TOKENS,
        metavar="N",
        help=f"that the model writes (default: {DEFAULT_TOKENS}; at most {MAX_TOKENS})",
    )
    add(
        "--prompts",
        nargs="+",
        default=[],
        metavar="FILE",
        help="as for `graft ab`. The table then holds pieces of them (default: built in)",
    )


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    if not 1 <= args.tokens <= MAX_TOKENS:
        raise GraftError(f"--tokens must be from 1 to {MAX_TOKENS}, not {args.tokens}.")
    if not find_spec("graft.experimental.tree"):
        raise GraftError("The tree experiment is not mounted. Add `-f compose/tree.yaml`.")
    out = Path(args.out).expanduser()
    if os.path.lexists(out):
        raise GraftError(f"{args.out} exists. Give another --out, or remove it.")
    paths.require_writable(args.out, "--out")
    paths.require_model(args.model, "The model")
    own = [prompt for source in args.prompts for prompt in prompts.load(source)]

    for name in SETTINGS:
        os.environ.pop(variable(name), None)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if emulator.needed():
        os.environ.update(emulator.ENVIRONMENT)
    learn = import_module("graft.experimental.tree.adapters.successors.learn").learn
    rows = learn(["--model", args.model, *vllm_flags], own, args.tokens, out)
    print(f"Saved the successors of {rows:,} runs of tokens. Serve with --successors {args.out}")
    return 0
