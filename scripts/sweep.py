"""Rehearse every generative architecture of vLLM with trees, and write down which tree each gets.

The results are the list that `--tree auto` reads, and the docs' page of architectures.
"""

import argparse
import json
import logging
import multiprocessing
import signal
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from graft.launch import gpus, stand_in
from graft.launch.options import Options
from graft.launch.variants import Variants
from graft.settings import Settings
from scripts.lib.default_configs import configs_for
from scripts.lib.shapes import write_config

ROOT = Path(__file__).parent.parent
LIST, PAGE = "experimental/tree/adapters/architectures.json", "docs/reference/architectures.md"
_FLAGS = ["--language-model-only", "--skip-tokenizer-init", "--max-model-len", "auto"]
_POOLING = "pooling"  # which generates nothing, and is left out
_SECONDS = 120  # for one architecture
_OPENING = """\
# Architectures

<!-- `python -m scripts.sweep` generates this page. -->

This is what `--tree auto` gives each of vLLM's generative architectures. Each was put through
[`graft check`](check.md) for an H100, with no drafter, no images and no weights. The config was a
published one, the default of its class, or else a small generic one. A feature of your own config,
such as ALiBi or a KV format, can still mean [one path](../guide/trees.md#one-path).
"""
_GROUPS = {
    "best-first": "## Best-first",
    "path": "## One path",
    "refused": "## Refused",
    "unknown": "## Not checked\n\nThere was no config with which vLLM builds these. `auto` gives "
    "them one path.\nIf `graft check MODEL --tree best-first` passes, give that.",
}


def judge(job: tuple[str, list[dict[str, Any]]]) -> tuple[str, str, str]:
    """The result is the architecture, a key of `_GROUPS`, and a reason if there is one."""
    architecture, published = job
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_SECONDS)
    for config in published or configs_for(architecture):
        try:
            with tempfile.TemporaryDirectory() as folder:
                if verdict := _verdict(architecture, write_config(Path(folder), config)):
                    return architecture, *verdict
        except (Exception, KeyboardInterrupt):  # a model's code may do anything with a wrong config
            continue
    return architecture, "unknown", ""


def _verdict(architecture: str, model: str) -> tuple[str, str] | None:
    attempt = Variants(Options(model, Settings(), _FLAGS)).attempt
    stock = attempt(Settings())
    if not stock.passes or stock.config.model_config.architecture != architecture:
        return None
    if stock.config.model_config.runner_type != "generate":
        return _POOLING, ""
    if stock.config.model_config.is_hybrid and len(stock.backends["attention"]) < 2:
        return None  # this config has left a kind of layer out
    if (whole := attempt(Settings(tree="best-first"))).passes:
        return "best-first", ""
    path = attempt(Settings(tree="path"))
    refusal = (whole if path.passes else path).refusal
    if refusal is None:
        return None
    reason = refusal.split(". ")[0].removeprefix("Trees do not work with ").split(", such as")[0]
    reason = reason.removesuffix(f" of {architecture}").rstrip(".")
    return "path" if path.passes else "refused", reason


def page(results: list[tuple[str, str, str]]) -> str:
    groups: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in _GROUPS}
    for architecture, verdict, reason in sorted(results):
        groups[verdict][reason].append(f"`{architecture}`")
    parts = [_OPENING.rstrip()]
    for verdict, by_reason in groups.items():
        parts.append(_GROUPS[verdict])
        if "" in by_reason:
            parts.append(textwrap.fill(", ".join(by_reason[""]), 100, break_long_words=False))
        else:
            rows = (f"| {why} | {', '.join(names)} |" for why, names in sorted(by_reason.items()))
            parts.append("\n".join(["| Because of | Architectures |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", nargs="*", type=Path, help="config.json files to try first")
    published = [json.loads(each.read_text()) for each in parser.parse_args().published]
    stand_in.install(gpus.named("H100"))
    logging.disable(logging.ERROR)  # of the configs that do not fit
    from vllm.model_executor.models import registry

    judge(("LlamaForCausalLM", []))  # so that the processes inherit vLLM's imports
    signal.alarm(0)
    jobs = [
        (name, [each for each in published if each["architectures"] == [name]])
        for name in registry._TEXT_GENERATION_MODELS
        | registry._MULTIMODAL_MODELS
        | registry._TRANSFORMERS_SUPPORTED_MODELS
    ]
    results = []
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for result in pool.imap_unordered(judge, jobs):
            results += [result] * (result[1] != _POOLING)
            print(*result, flush=True)
    passed = sorted(name for name, verdict, _ in results if verdict == "best-first")
    (ROOT / LIST).write_text(json.dumps(passed, indent=0) + "\n")
    (ROOT / PAGE).write_text(page(results))


if __name__ == "__main__":
    main()
