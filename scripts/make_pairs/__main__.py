"""Trains a dense and a MoE pair into a folder that has a prompts.json, on one CPU core."""

import argparse
import json
from pathlib import Path

import torch

from . import corpus
from .checkpoints import DFLASH, TARGETS, load, save
from .drafter import Drafter
from .reference import BUILDERS, expected_results
from .target import Target
from .training import distil_drafter, train_target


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
        train_pairs(args.folder, args.seed)
    for name in TARGETS:
        results = expected_results(args.folder / name, prompts)
        text = json.dumps(results, separators=(",", ":"))
        (args.folder / name / "expected.json").write_text(text + "\n")
        print(name, {builder: results[builder]["tokens_per_step"] for builder in BUILDERS})


def train_pairs(folder: Path, seed: int) -> None:
    sources = corpus.read_sources()
    tokenizer = corpus.train_tokenizer(sources)
    text = corpus.encode(tokenizer, sources)
    for name, config in TARGETS.items():
        torch.manual_seed(seed)
        train_target(target := Target(config), text)
        save(target, folder / name / "target")
        corpus.save_tokenizer(tokenizer, folder / name / "target")

        torch.manual_seed(seed)
        rounded = load(Target, folder / name / "target")
        distil_drafter(drafter := Drafter(DFLASH), rounded, text)
        save(drafter, folder / name / "dflash")


if __name__ == "__main__":
    main()
