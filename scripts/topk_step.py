"""The cost of a decode step with the stable top-k, beside stock vLLM. Needs a GPU.

The model has four layers of DeepSeek-V3.2's attention, few experts, and random weights.
"""

import argparse
import tempfile
from pathlib import Path

from scripts.lib import rounds
from scripts.lib.shapes import SPARSE_MLA, write_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rounds.add_arguments(parser, context=[6000, 32000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"model": write_config(Path(folder, "model"), SPARSE_MLA)}
        variants = {"stable top-k": {"GRAFT_STABLE_TOPK": "1"}}
        rounds.compare_with_stock(args, Path(folder), arguments, variants)


if __name__ == "__main__":
    main()
