"""Starts the servers that the benchmark compares: graft's, and stock vLLM in each of its modes."""

import argparse
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graft.errors import GraftError
from graft.launch.drafter import speculative_config
from scripts.lib.stock import stock_environment

GRAFT, PLAIN, CHAIN = "graft", "plain", "chain"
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
    "cooled": _Mode(_BLOCK | {"draft_temperature_scale": 0.7}),
    "adaptive": _Mode({"enable_adaptive_verification": True}),
    "suffix": _Mode(None, ["--speculative-config", json.dumps({"method": "suffix"})]),
    "replay": _Mode(None, _REPLAY),
    "replay-block": _Mode(_BLOCK, _REPLAY),
}
RIVALS = tuple(_MODES)
_BOOT_SECONDS = 1800
_IN_THE_LOG = {
    "KV cache tokens": r"KV cache size: ([\d,]+) tokens",
    "graphs GiB": r"Graph capturing finished in .* took ([\d.]+) GiB",
}


class Server:
    """Starts at once. Use it with `closing`, and call `wait` before the first request."""

    def __init__(self, name: str, flags: list[str], variables: dict[str, str], log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.name, self.log, self.url = name, log, f"http://127.0.0.1:{port}"
        inherited = {name: value for name, value in os.environ.items() if "GRAFT_" not in name}
        local = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        local["VLLM_USE_RUST_FRONTEND"] = "0"  # every server gets the frontend that graft needs
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self.started = time.monotonic()
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "graft", "serve", *flags, *address],
                env=inherited | local | variables,
                stdout=output,
                stderr=output,
            )

    def wait(self) -> dict[str, float | None]:
        """Returns what its start-up cost."""
        while "startup complete" not in (text := self.log.read_text(errors="replace")):
            # The API server can outlive an engine that fails at the end of its start-up.
            has_failed = self.process.poll() is not None or "EngineCore failed to start" in text
            if has_failed or time.monotonic() > self.started + _BOOT_SECONDS:
                raise GraftError(f"The {self.name} server did not start. See {self.log}.")
            time.sleep(0.2)
        costs: dict[str, float | None] = {"seconds": time.monotonic() - self.started}
        for name, pattern in _IN_THE_LOG.items():
            found = re.findall(pattern, text)
            costs[name] = float(found[-1].replace(",", "")) if found else None
        return costs

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


def rivals_for(model: str) -> list[str]:
    """Every mode that vLLM offers for the model."""
    from vllm.config import ModelConfig  # slow to import

    can_replay = ModelConfig(model, skip_tokenizer_init=True).supports_replayssm
    return [name for name, mode in _MODES.items() if can_replay or mode.flags != _REPLAY]


class Launcher:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.chain = args, speculative_config(args.model, args.drafter, args.depth)
        self.stock = stock_environment(folder / "servers")

    def start(self, name: str, flags: list[str], purpose: str) -> Server:
        changes, own = _MODES[CHAIN if name == GRAFT else name]
        if changes is not None:
            own = [*own, "--speculative-config", json.dumps(self.chain | changes)]
        if name == GRAFT:
            own = [*own, "--tree", "best-first", "--memory", str(getattr(self.args, "memory", 0))]
        flags = [self.args.model, *flags, *shlex.split(self.args.server_args), *own]
        variables = {} if name == GRAFT else self.stock
        return Server(name, flags, variables, self.args.out / f"{purpose}-{name}.log")
