"""This command trains a small target and its drafter, and inflates them to large models' shapes.

It writes FOLDER/small/dense, FOLDER/small/moe and FOLDER/SHAPE, each with target/ and dflash/.
"""

import argparse
from pathlib import Path

from graft.errors import GraftError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--shapes", nargs="*", choices=("dense", "hybrid", "moe"), default=["dense"])
    add("--source", type=Path, help="a small dense pair to inflate, in place of training one")
    add("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    import torch  # slow to import

    from scripts.make_pairs import inflate, sizes, training

    if taken := [
        name for name in args.shapes if (args.folder / name / "dflash/config.json").exists()
    ]:
        raise GraftError(f"{args.folder / taken[0]} already holds a pair. Remove it first.")
    args.folder.mkdir(parents=True, exist_ok=True)  # a bad path fails before the training
    small = args.folder / "small"
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if not args.source and not (small / "moe/dflash/config.json").exists():
            training.train_pairs(small, sizes.SMALL, args.seed)
        source = args.source or small / "dense"
        for name in dict.fromkeys(args.shapes):
            if cause := inflate.misfit(source, inflate.SHAPES[name]):
                raise GraftError(f"The pair in {source} cannot be inflated: {cause}.")
            inflate.inflate(source, inflate.SHAPES[name], args.folder / name)
            print(f"--model {args.folder / name}/target --drafter {args.folder / name}/dflash")
