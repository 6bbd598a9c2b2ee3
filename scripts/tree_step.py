"""The cost of a decode step with trees, beside stock vLLM's DFlash chain. Needs a GPU.

The models have a real one's shape and random weights. The engines take 66 GiB together. The scores
are the drafter's; scripts.bench times the tuned ones.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from graft.launch.drafter import speculative_config
from scripts.lib import rounds, shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=63)
    parser.add_argument("--shape", choices=shapes.PAIRS, default="qwen3")
    parser.add_argument("--depth", type=int, help="the drafts of the stock chain; default: 15")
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
        model, drafter = (
            shapes.write_config(Path(folder, name), config)
            for name, config in zip(("target", "drafter"), shapes.PAIRS[args.shape], strict=True)
        )
        arguments: dict[str, Any] = {"model": model}
        arguments["speculative_config"] = speculative_config(model, drafter, args.depth)
        if args.shape != "qwen3":
            arguments["kv_cache_memory_bytes"] = shapes.LARGE_CACHE
            del variants["patched, nothing on"]  # there is room for two engines
        rounds.compare_with_stock(args, Path(folder), arguments, variants)


if __name__ == "__main__":
    main()
