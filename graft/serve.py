"""`graft serve`: turns settings into a `vllm serve` command, prints it, and becomes it."""

import argparse
import json
import os
import shlex
import sys
from dataclasses import dataclass, fields, replace

from graft import baked, emulator, experiments
from graft.drafter import speculative_config
from graft.errors import GraftError
from graft.settings import Settings, flag, variable

_SPECULATION_FLAGS = (
    "--speculative-config",
    "-sc",
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
)
_SECRET_FLAGS = ("--api-key", "--hf-token")


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    arguments: list[str]  # of `vllm`

    def __str__(self) -> str:
        """The command as a shell takes it, with secrets hidden."""
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words.append("vllm")
        secret = False
        for argument in self.arguments:
            if argument.startswith("--"):
                secret = _flag_name(argument) in _SECRET_FLAGS
                if secret and "=" in argument:
                    argument = f"{_flag_name(argument)}=HIDDEN"
            elif secret:
                argument = "HIDDEN"
            words.append(shlex.quote(argument))
        return " ".join(words)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    _add_settings(parser)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        name, metavar, help = (
            flag(setting.name),
            setting.metadata["metavar"],
            setting.metadata["help"],
        )
        if metavar:
            parser.add_argument(name, metavar=metavar, help=help)
        else:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=help)


def build_command(model: str, settings: Settings, vllm_flags: list[str], emulate: bool) -> Command:
    arguments = ["serve", model]
    own_speculation = [name for name in map(_flag_name, vllm_flags) if name in _SPECULATION_FLAGS]
    if settings.drafter and own_speculation:
        raise GraftError(f"--drafter and {own_speculation[0]} both set the drafter. Keep one.")
    if settings.drafter:
        config = speculative_config(model, settings.drafter, settings.depth)
        arguments += ["--speculative-config", json.dumps(config)]

    for_engine = replace(settings, drafter=None, depth=None).given()
    environment = {variable(name): str(value) for name, value in for_engine.items()}
    if emulate:
        environment |= emulator.ENVIRONMENT
    return Command(environment, arguments + vllm_flags)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> None:
    defaults, baked_flags = baked.defaults(_add_settings)
    variables = {name: value for name, value in os.environ.items() if value.strip()}
    settings, vllm_flags = Settings.read(vars(args), defaults | variables), baked_flags + vllm_flags
    if baked.is_stock():
        stock = Settings(drafter=settings.drafter, depth=settings.depth)
        left_out = ", ".join(flag(name) for name in settings.given() if name not in stock.given())
        print(f"graft: this image is stock vLLM, so it runs without {left_out or 'patches'}.")
        settings = stock
    experiments.require_ready(settings)
    command = build_command(args.model, settings, vllm_flags, emulator.needed())
    print(command, flush=True)

    ours = {variable(setting.name) for setting in fields(Settings)}
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    argv = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *command.arguments]
    os.execve(sys.executable, argv, inherited | command.environment)


def _flag_name(argument: str) -> str:
    """vLLM reads --a_b as --a-b, and --a-b.key=1 as a part of --a-b."""
    return argument.partition("=")[0].partition(".")[0].replace("_", "-")
