"""This module keeps an engine in a process of its own, and passes questions to its driver."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from graft.errors import GraftError
from scripts.bench.environment import base_environment

REPLY = "REPLY "


class EngineProcess:
    """It boots as soon as it is made, so several can boot side by side. Use it with `closing`."""

    def __init__(self, arguments: dict[str, Any], variables: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "scripts.bench.engines.driver", json.dumps(arguments)],
                env=base_environment() | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"} | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def ask(self, method: str, *arguments: Any) -> Any:
        """`method` is one of Driver's."""
        assert self.process.stdout
        if self.process.poll() is None:
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(REPLY):
                return json.loads(line.removeprefix(REPLY))
        ending = self.log.read_text(errors="replace")[-3000:]
        raise GraftError(f"An engine stopped. {self.log} ends:\n{ending}")

    def close(self) -> None:
        self.process.communicate()
