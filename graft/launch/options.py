"""What `graft serve` and `graft check` are asked for: the model, the settings and vLLM's flags."""

import argparse
import os
from dataclasses import dataclass, field, fields

from graft import paths
from graft.errors import GraftError
from graft.launch import baked, compose
from graft.launch.vllm_flags import VllmFlags, name_of, require_json_quotes, take
from graft.settings import Settings, flag, variable

_SWITCHED = {"1": "", "true": "", "on": "", "0": "no-", "false": "no-", "off": "no-"}


def add_settings(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        name, about = flag(setting.name), setting.metadata
        help = about["help"].replace("%", "%%")  # argparse formats it
        if about["metavar"]:
            parser.add_argument(name, metavar=about["metavar"], help=help)
        else:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=help)


def respelled(words: list[str]) -> list[str]:
    """graft's flags as argparse wants them: no underscore, and no value after a switch."""
    takes_value = {flag(each.name): bool(each.metadata["metavar"]) for each in fields(Settings)}
    result: list[str] = []
    for word in words:
        name, (_, equals, value) = name_of(word), word.partition("=")
        if takes_value.get(name) is False and value.lower() in _SWITCHED:
            result.append(f"--{_SWITCHED[value.lower()]}{name[2:]}")
        elif result and takes_value.get(result[-1]) is False and word.lower() in _SWITCHED:
            result[-1] = f"--{_SWITCHED[word.lower()]}{result[-1][2:]}"
        elif name.replace("--no-", "--") in takes_value:
            result.append(name + equals + value)
        else:
            result.append(word)
    return result


@dataclass(frozen=True)
class Options:
    model: str
    settings: Settings
    vllm_flags: list[str]
    left_out: list[str] = field(default_factory=list)  # the flags that a stock image ignores

    @classmethod
    def read(cls, args: argparse.Namespace, words: list[str]) -> "Options":
        """`words` are those that graft's parser left over. The image's defaults go under both."""
        if compose.is_in_use():
            compose.clean_environment()
        defaults, baked_flags = baked.defaults(add_settings, respelled)
        model = getattr(args, "model", None)
        if model is None and words and not words[0].startswith("-"):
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
