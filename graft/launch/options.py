"""Read the model, the settings and vLLM's flags that `graft serve` or `graft check` was given."""

import argparse
import os
from dataclasses import dataclass, field

from graft import paths
from graft.errors import GraftError
from graft.launch import baked, compose
from graft.launch.vllm_flags import VllmFlags, require_json_quotes, take
from graft.settings import Settings, variable


@dataclass(frozen=True)
class Options:
    model: str
    settings: Settings
    vllm_flags: list[str]
    left_out: list[str] = field(default_factory=list)  # the flags that a stock image ignores

    @classmethod
    def read(cls, args: argparse.Namespace, words: list[str]) -> "Options":
        """Lay `args`, and the `words` that graft's parser left, over the image's defaults."""
        if compose.is_in_use():
            compose.clean_environment()
        defaults, baked_flags = baked.defaults()
        model = None
        if words and not words[0].startswith("-"):
            model, *words = words
        named, words = take(baked_flags + words, "--model")
        config, words = take(words, "--config")
        words += ["--config", config] if config else []  # vLLM ignores --config=FILE
        require_json_quotes(words)
        flags = VllmFlags.read(words)
        if model and named and model != named:
            raise GraftError(f"MODEL is {model}, and --model is {named}. Keep one.")
        if not (model := model or named or flags.values.get("--model")):
            # Which of vLLM's flags take a value is unknown here, so a value could pass for MODEL.
            where = f"before {words[0]} and vLLM's other flags" if words else "after the command"
            raise GraftError(f"Put MODEL {where}, or give --model, or `model:` in --config.")
        compose.require_one_model(model, flags)

        default_model, _, drafter = os.environ.get("GRAFT_DEFAULT_PAIR", "").partition(" ")
        if model == default_model and not flags.speculation():
            defaults.setdefault(variable("drafter"), drafter)
        if baked.is_stock():
            settings, left_out = baked.stock_settings(vars(args), defaults)
        else:
            settings, left_out = Settings.read(vars(args), os.environ, defaults), []
        options = cls(str(model), settings, words, left_out)
        paths.require_model(options.model, "The model")
        flags.check_files()
        return options
