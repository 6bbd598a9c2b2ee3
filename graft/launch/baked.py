"""What an image's tag was built with: defaults under the flags and variables of `graft serve`."""

import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import fields

from graft import experiments
from graft.errors import GraftError
from graft.settings import Settings, variable


def is_stock() -> bool:
    return os.environ.get("GRAFT_BAKED_STOCK") == "1"


def defaults(
    add_settings: Callable[[argparse.ArgumentParser], None],
    respell: Callable[[list[str]], list[str]] = list,
) -> tuple[dict[str, str], list[str]]:
    """graft's variables, and vLLM's flags."""
    parser = argparse.ArgumentParser("the image's FLAGS", allow_abbrev=False, add_help=False)
    add_settings(parser)
    try:
        words = shlex.split(os.getenv("GRAFT_BAKED_FLAGS", ""))
    except ValueError as error:
        raise GraftError(f"The image's FLAGS cannot be split into words: {error}.") from None
    flags, vllm_flags = parser.parse_known_args(respell(words))
    names = os.environ.get("GRAFT_BAKED_EXPERIMENTS", "").split()
    values = {each.switch: each.default for each in map(experiments.named, names)}
    chosen = {name: value for name, value in vars(flags).items() if value is not None}
    replaced = (each.metadata["replaces"] for each in fields(Settings) if each.name in chosen)
    values |= {name: "0" for name in replaced if name in values} | chosen
    given = [setting.name for setting in fields(Settings) if setting.name in values]
    return {variable(name): str(values[name]) for name in given}, vllm_flags
