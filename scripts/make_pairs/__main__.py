"""This command trains the tests' tiny pairs into a folder with a prompts.json, on one CPU core."""

import argparse
import json
from pathlib import Path

import torch

from .reference import BUILDERS, expected_results
from .sizes import TINY
from .training import train_pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as tests/pairs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-training", action="store_true", help="only rewrite expected.json")
    args = parser.parse_args()
    if not (args.folder / "prompts.json").is_file():
        parser.error(f"{args.folder} needs a prompts.json: a list of texts.")
    prompts = json.loads((args.folder / "prompts.json").read_text("utf-8-sig"))

    torch.set_num_threads(1)
    if not args.no_training:
        train_pairs(args.folder, TINY, args.seed)
    for name in TINY.targets:
        results = expected_results(args.folder / name, prompts)
        text = json.dumps(results, separators=(",", ":"))
        (args.folder / name / "expected.json").write_text(text + "\n")
        print(name, {builder: results[builder]["tokens_per_step"] for builder in BUILDERS})


if __name__ == "__main__":
    main()
