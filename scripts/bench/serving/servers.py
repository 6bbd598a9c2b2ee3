"""This module starts the servers: graft's, another checkout's, and stock vLLM in each mode."""

import argparse
import json
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graft.errors import GraftError
from graft.launch.drafter import speculative_config
from scripts.bench.environment import base_environment
from scripts.bench.serving.checkout import Install, find_install
from scripts.lib.stock import stock_environment

GRAFT, PLAIN, CHAIN = "graft", "plain", "chain"
OTHER = "checkout"  # graft from another checkout
NO_DRAFTER = "none"
_BLOCK = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
_REPLAY = ["--use-replayssm"]


class _Mode(NamedTuple):
    chain: dict[str, Any] | None  # its changes to the drafter's chain; None for no such drafter
    flags: Sequence[str] = ()


_MODES = {
    PLAIN: _Mode(None),
    "full": _Mode(None, ["--compilation-config.cudagraph_mode=FULL"]),
    CHAIN: _Mode({}),
    "block": _Mode(_BLOCK),
    "fp8-block": _Mode(_BLOCK | {"quantization": "fp8_per_channel"}),
    "cooled": _Mode(_BLOCK | {"draft_temperature_scale": 0.7}),
    "adaptive": _Mode({"enable_adaptive_verification": True}),
    "suffix": _Mode(None, ["--speculative-config", json.dumps({"method": "suffix"})]),
    "replay": _Mode(None, _REPLAY),
    "replay-block": _Mode(_BLOCK | {"num_speculative_tokens": 7}, _REPLAY),  # it takes no more
}
RIVALS = tuple(_MODES)
_BOOT_SECONDS = 1800
_IN_THE_LOG = {
    "KV cache tokens": r"KV cache size: ([\d,]+) tokens",
    "graphs GiB": r"Graph capturing finished in .* took ([\d.]+) GiB",
}


class Server:
    """A server starts at once. Use it with `closing`, and call `wait` before the first request."""

    def __init__(self, name: str, flags: list[str], install: Install, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.name, self.log, self.url = name, log, f"http://127.0.0.1:{port}"
        frontend = {"VLLM_USE_RUST_FRONTEND": "0"}  # every server gets the one that graft needs
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self.started = time.monotonic()
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*install.python, "-m", "graft", "serve", *flags, *address],
                env={**base_environment(), **frontend, **install.variables},
                stdout=output,
                stderr=output,
            )

    def wait(self) -> dict[str, float | None]:
        """The result is what its start-up cost."""
        while "startup complete" not in (text := self.log.read_text(errors="replace")):
            # The API server can outlive an engine that fails at the end of its start-up.
            has_failed = self.process.poll() is not None or "EngineCore failed to start" in text
            if has_failed or time.monotonic() > self.started + _BOOT_SECONDS:
                raise GraftError(f"The {self.name} server did not start. See {self.log}.")
            time.sleep(0.2)
        costs: dict[str, float | None] = {"seconds": round(time.monotonic() - self.started)}
        for name, pattern in _IN_THE_LOG.items():
            found = re.findall(pattern, text)
            costs[name] = float(found[-1].replace(",", "")) if found else None
        return costs

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


def rivals_for(model: str, has_drafter: bool) -> list[str]:
    """The result is every mode that vLLM offers for the model."""
    from vllm.config import ModelConfig  # slow to import

    can_replay = ModelConfig(model, skip_tokenizer_init=True).supports_replayssm
    names = [name for name, mode in _MODES.items() if can_replay or mode.flags != _REPLAY]
    return [name for name in names if has_drafter or not needs_drafter(name)]


def needs_drafter(rival: str) -> bool:
    return _MODES[rival].chain is not None


class Launcher:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.chain = args, None
        if args.drafter != NO_DRAFTER:
            self.chain = speculative_config(args.model, args.drafter, args.depth)
        self.grafts = {GRAFT: Install()}
        if args.against:
            self.grafts[OTHER] = find_install(args.against)
        self.stock = Install(variables=stock_environment(folder))

    def start(self, name: str, flags: list[str]) -> Server:
        changes, own = _MODES[CHAIN if name in self.grafts else name]
        if changes is not None and self.chain:
            own = [*own, "--speculative-config", json.dumps(self.chain | changes)]
        if name in self.grafts:
            own = [*own, "--tree", "best-first", "--memory", str(self.args.memory)]
            own += shlex.split(self.args.graft_args)
        flags = [self.args.model, *flags, *shlex.split(self.args.server_args), *own]
        log = self.args.out / f"serving-{name}.log"
        return Server(name, flags, self.grafts.get(name, self.stock), log)
