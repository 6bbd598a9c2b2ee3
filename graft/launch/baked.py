"""Read the defaults that an image was built with. Flags and variables override them."""

import argparse
import os
import shlex
from collections.abc import Mapping

from graft import experiments
from graft.errors import GraftError
from graft.launch.setting_flags import add_settings, respelled
from graft.settings import SETTINGS, Settings, flag, variable


def is_stock() -> bool:
    return os.environ.get("GRAFT_BAKED_STOCK") == "1"


def stock_settings(
    flags: Mapping[str, object], defaults: Mapping[str, str]
) -> tuple[Settings, list[str]]:
    """Return the drafter's settings, and the flags of the other settings that were given.

    Those are not parsed, so that a .env for any other tag also boots the stock one.
    """
    kept, left_out = ("drafter", "depth"), []
    for name in SETTINGS:
        text = os.getenv(variable(name), "").strip() or defaults.get(variable(name))
        if name not in kept and (flags.get(name) or text):
            left_out.append(flag(name))
    environ, baked = (
        {variable(name): layer.get(variable(name), "") for name in kept}
        for layer in (os.environ, defaults)
    )
    return Settings.read({name: flags.get(name) for name in kept}, environ, baked), left_out


def defaults() -> tuple[dict[str, str], list[str]]:
    """Return the image's defaults, as graft's variables and vLLM's flags."""
    parser = argparse.ArgumentParser("the image's FLAGS", allow_abbrev=False, add_help=False)
    add_settings(parser)
    try:
        words = shlex.split(os.getenv("GRAFT_BAKED_FLAGS", ""))
    except ValueError as error:
        raise GraftError(f"The image's FLAGS cannot be split into words: {error}.") from None
    flags, vllm_flags = parser.parse_known_args(respelled(words))
    names = os.environ.get("GRAFT_BAKED_EXPERIMENTS", "").split()
    values = {each.switch: each.default for each in map(experiments.named, names)}
    chosen = {name: value for name, value in vars(flags).items() if value is not None}
    replaced = (SETTINGS[name].replaces for name in chosen)
    values |= {name: "0" for name in replaced if name in values} | chosen
    return {variable(name): str(value) for name, value in values.items()}, vllm_flags
