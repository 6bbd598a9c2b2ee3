"""Turns the benchmark's samples into tables of medians and ratios."""

import statistics
from collections import defaultdict
from typing import Any

from scripts.lib.bench_engines import CHAIN, PAPER, PLAIN, SIZES, TREE, Samples

THROUGHPUT = "tokens a second"


def summarise(samples: Samples) -> dict[str, list[dict[str, Any]]]:
    cases: dict[Any, dict[str, float]] = defaultdict(dict)
    for (section, case, variant), values in samples.items():
        cases[section, case][variant] = statistics.median(values)

    tables = defaultdict(list)
    row: dict[str, Any]
    for (section, case), figures in cases.items():
        if section == "steps":
            title, row = "ms a step", {"batch": case[0], "context": case[1], **figures}
            for size in SIZES:
                tree = figures[f"{TREE} {size}"]
                row[f"{size} / chain"] = tree / figures[CHAIN]
                row[f"{size} / chain {size}"] = tree / figures[f"{CHAIN} {size}"]
        elif section == "throughput":
            title, row = THROUGHPUT, {"concurrency": case[0], **figures}
            row["ratio"] = figures[TREE] / max(figures[CHAIN], figures[PLAIN])
        elif section == "memory":
            title, row = "GiB of tensors on the GPU", dict(figures)
        else:
            title, row = "tokens a step", {"prompts": case[0], "temperature": case[1], **figures}
            row["ratio"] = figures["tuned scores"] / figures[PAPER]
        tables[title].append(row)
    return tables
