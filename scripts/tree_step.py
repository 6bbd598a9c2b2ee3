"""The cost of a decode step with trees, beside stock vLLM's DFlash chain. Needs a GPU.

The models have Qwen3-8B's shape and random weights. Each engine takes 22 GiB. The scores are
the drafter's; scripts.bench times the tuned ones.
"""

import argparse
import tempfile
from pathlib import Path

from graft.launch.drafter import speculative_config
from scripts.lib import rounds
from scripts.lib.shapes import QWEN3_8B, QWEN3_8B_DFLASH, write_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=63)
    rounds.add_arguments(parser, context=[1024])
    args = parser.parse_args()
    variants = {
        "patched, nothing on": {},
        f"best-first {args.nodes}": {
            "GRAFT_TREE": "best-first",
            "GRAFT_NODES": str(args.nodes),
            "GRAFT_SCORES": "drafter",
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(Path(folder, "target"), QWEN3_8B)
        drafter = write_config(Path(folder, "drafter"), QWEN3_8B_DFLASH)
        arguments = {"model": model, "speculative_config": speculative_config(model, drafter, None)}
        rounds.compare_with_stock(args, Path(folder), arguments, variants)


if __name__ == "__main__":
    main()
