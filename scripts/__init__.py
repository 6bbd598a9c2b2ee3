"""Benchmarks. Run them from the repository's root, as `python -m scripts.NAME`."""

from graft.moved import keep_names

_IN_LIB = (
    "bench_engines",
    "bench_plot",
    "bench_tables",
    "bench_worker",
    "branch_worker",
    "closed_loop",
    "graph_timer",
    "random_weights",
    "replay",
    "rounds",
    "shapes",
    "stock",
    "timed_engine",
)
keep_names(__name__, {name: f"lib.{name}" for name in _IN_LIB})
