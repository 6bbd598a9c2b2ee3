"""`graft serve` turns settings into a `vllm serve` command, prints it, and executes it."""

import argparse
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, replace

from graft import emulator, experiments, paths
from graft.errors import GraftError
from graft.launch import baked, compose
from graft.launch.drafter import speculative_config
from graft.launch.options import Options
from graft.launch.vllm_flags import VllmFlags, is_secret
from graft.settings import SETTINGS, Settings, variable

_GUARD = "graft.engine.api_key.Guard"
_RUST = "VLLM_USE_RUST_FRONTEND"


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    arguments: list[str]  # These follow the word `vllm`.

    def __str__(self) -> str:
        """Return the command as a shell takes it, with secrets hidden."""
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words.append("vllm")
        secret = False
        for argument in self.arguments:
            if re.match(r"--|-[a-zA-Z]{1,4}\d?($|[.=])", argument):  # a flag, long or short
                secret = is_secret(argument)
                if secret and "=" in argument:
                    argument = f"{argument.partition('=')[0].replace('_', '-')}=HIDDEN"
            elif secret:
                argument = "HIDDEN"
            words.append(shlex.quote(argument))
        return " ".join(words)

    def variables(self) -> dict[str, str]:
        """Return this process's environment, with the command's settings in place of others."""
        ours = set(map(variable, SETTINGS))
        return {k: v for k, v in os.environ.items() if k not in ours} | self.environment


def build_command(model: str, settings: Settings, vllm_flags: list[str], emulate: bool) -> Command:
    arguments, flags = ["serve", model], VllmFlags.read(vllm_flags)
    if settings.drafter:
        if own := flags.speculation():
            raise GraftError(f"--drafter and {own} both set the drafter. Keep one.")
        access = flags.access(is_target=settings.drafter == model)
        config = speculative_config(model, settings.drafter, settings.depth, **access)
        config |= {"revision": access["revision"]} if "revision" in access else {}
        arguments += ["--speculative-config", json.dumps(config)]

    for_engine = replace(settings, drafter=None, depth=None).given()
    environment = {variable(name): str(value) for name, value in for_engine.items()}
    if flags.has("--api-key") or os.environ.get("VLLM_API_KEY"):
        environment |= _python_frontend(flags)
        arguments += ["--middleware", _GUARD]
    if emulate:
        environment |= emulator.ENVIRONMENT
    return Command(environment, arguments + vllm_flags)


def _python_frontend(flags: VllmFlags) -> dict[str, str]:
    """Return the variables that select vLLM's Python HTTP server, the only one with middleware."""
    if flags.get("--grpc"):
        raise GraftError(
            "An API key is set, and vLLM's --grpc server would answer without it. Leave out "
            "--grpc, or unset the key and guard the port in another way."
        )
    rust = os.environ.get(_RUST, "0").strip().lower()
    if rust not in ("0", "auto"):
        raise GraftError(
            "An API key is set, and vLLM's Rust frontend would answer some routes without it. "
            f"Unset {_RUST}, or unset the key and guard the port in another way."
        )
    return {_RUST: "0"} if rust == "auto" else {}


def _should_emulate(flags: VllmFlags) -> bool:
    if emulator.requested():
        return True
    if not emulator.needed():
        return False
    if flag := flags.cluster_flag():
        print(
            f"graft: there is no GPU here. With {flag} this server is one part of a cluster, so it "
            "runs as `vllm serve` would. GRAFT_EMULATE=1 asks for the emulator."
        )
        return False
    if compose.is_in_use():
        compose.require_no_gpu_was_picked()
    return True


def run(args: argparse.Namespace, vllm_flags: list[str]) -> None:
    options = Options.read(args, vllm_flags)
    settings = options.settings
    if baked.is_stock():
        left_out = ", ".join(options.left_out)
        print(f"graft: this image is stock vLLM, so it runs without {left_out or 'patches'}.")
    experiments.require_ready(settings)
    paths.check_settings(settings)
    if emulate := _should_emulate(VllmFlags.read(options.vllm_flags)):
        os.environ.update(emulator.ENVIRONMENT)  # reading the drafter's config imports vLLM
    command = build_command(options.model, settings, options.vllm_flags, emulate)
    print(command, flush=True)
    _exec(command, is_supervised=compose.is_in_use())


def show_vllm_help(word: str) -> None:
    """Execute `vllm serve` with `word`, which is --help=all or --help=TOPIC."""
    _exec(Command(emulator.ENVIRONMENT if emulator.needed() else {}, ["serve", word]))


def _exec(command: Command, is_supervised: bool = False) -> None:
    python = [sys.executable, "-P", "-m"]
    argv = [*python, "vllm.entrypoints.cli.main", *command.arguments]
    if is_supervised:
        argv = [*python, "graft.launch.supervisor", *argv]
    os.execve(sys.executable, argv, command.variables())
