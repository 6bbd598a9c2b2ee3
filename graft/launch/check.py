"""`graft check` says what will run for a model, from its config alone."""

import argparse
import gc
import json
import sys
import textwrap
from contextlib import redirect_stdout
from typing import Any

from graft.launch import gpus, stand_in
from graft.launch.findings import Findings
from graft.launch.options import Options
from graft.patcher.package import Package

REFUSED, TOO_LARGE, UNKNOWN = 3, 4, 5  # exit codes; 1 and 2 are errors
_VERDICTS = {
    "starts": (0, "starts"),
    "refused": (REFUSED, "DOES NOT START."),
    "too_large": (TOO_LARGE, "DOES NOT START."),
    "unknown": (UNKNOWN, "UNKNOWN."),
}
_ASSUMED = "H100"
_NO_DRAFTER = (
    "none. Trees draft from the request's own text, and with successors from the model's own "
    "likeliest tokens. Best-first trees have those by default"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help=f"such as L4, B200, or sm_89:24 (default: this machine's, or else {_ASSUMED})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace, vllm_flags: list[str], of_env_file: bool = False) -> int:
    options = Options.read(args, vllm_flags)
    gpu = gpus.named(args.gpu) if args.gpu else gpus.installed()
    Package.find()
    if gpu is None:
        print(f"graft: no GPU is here, so this is for an {_ASSUMED}. See --gpu.", file=sys.stderr)
        gpu = gpus.named(_ASSUMED)
    gc.disable()  # it would take a third of the time, and this process soon ends
    with redirect_stdout(sys.stderr):  # vLLM and its libraries print there
        stand_in.install(gpu)
        found = Findings(options, gpu).gather()
    gc.freeze()
    # .env has the user's flags already, and must not get those that compose.yaml adds.
    if of_env_file:
        found["env"].pop("VLLM_ARGS", None)
    print(json.dumps(found, indent=2) if args.json else describe(found))
    return _VERDICTS[found["verdict"]][0]


def describe(found: dict[str, Any]) -> str:
    gpu, backends = found["gpu"], found["backends"]
    rows = {
        "model": ", ".join(filter(None, [found["model"], found["architecture"]])),
        "GPU": f"{gpu['name']}, sm_{gpu['capability']}, {gpu['gib']:g} GiB",
        "drafter": _drafter(found),
        **{each["title"]: _feature(each) for each in found["features"].values()},
        "backends": ", ".join(name for names in backends.values() for name in names),
        "weights": _weights(found["weights"]),
        "KV cache": _kv_cache(found["kv_cache"]),
        "as given": f"{_VERDICTS[found['verdict']][1]} {found['refusal'] or ''}",
    }
    lines = [
        textwrap.fill(
            text,
            100,
            initial_indent=f"{name:<14}",
            subsequent_indent=" " * 14,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, text in rows.items()
        if text
    ]
    if found["env"]:
        notes = [f"# {note}" for note in found["env_notes"]]
        lines += ["", "# For .env, with every feature that works:", env_lines(found["env"]), *notes]
    return "\n".join(lines)


def _drafter(found: dict[str, Any]) -> str:
    drafter, model = found["drafter"], found["model"]
    if drafter is None:
        return _NO_DRAFTER if found["features"].get("tree", {}).get("works") else "none"
    name = "the model's own MTP head" if drafter["model"] == model else drafter["model"]
    hint = "" if drafter["asked"] else f". To use it, give --drafter {model}"
    return f"{name}: {drafter['method']}, depth {drafter['depth']}{hint}"


def _feature(feature: dict[str, Any]) -> str:
    if feature["works"]:
        return f"yes. {feature['note']}" if feature["note"] else "yes"
    return f"{'no' if feature['known'] else 'unknown'}. {feature['reason']}"


def _weights(weights: dict[str, Any] | None) -> str:
    if weights is None:
        return "unknown"
    size = "about {gib_a_gpu:.1f} GiB on each of {gpus} GPU(s) with {usable_gib_a_gpu} GiB to use"
    return f"{size.format(**weights)}: they {'fit' if weights['fits'] else 'DO NOT FIT'}"


def _kv_cache(cache: dict[str, Any] | None) -> str:
    if cache is None:
        return "unknown"
    size = "{gib_a_gpu:.1f} GiB a GPU for {max_model_len} tokens, and {free_gib_a_gpu:.1f} is free"
    outcome = "it fits" if cache["fits"] else "it DOES NOT FIT"
    if cache["shortens"]:
        outcome = "the context is shortened to about {longest} tokens"
    elif cache["longest"] and not cache["fits"]:
        outcome += ". About {longest} tokens do"
    return f"{size}: {outcome}".format(**cache)


def env_lines(values: dict[str, str]) -> str:
    return "\n".join(f"{name}={_quoted(value)}" for name, value in values.items())


def _quoted(value: str) -> str:
    """Quote a value for .env. Inside double quotes, compose expands $ and backslashes."""
    if not any(character in value for character in "$#'\"\\\n"):
        return value
    return json.dumps(value, ensure_ascii=False).replace("$", "$$")
