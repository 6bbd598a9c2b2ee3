"""Runs `graft serve` on a free local port. It sees a GPU only with --gpu."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from graft import emulator
from graft.cli import main
from graft.client.api import Metrics
from tests import forks

API_KEY = "key-for-tests"


@dataclass
class Server:
    url: str
    log: Path

    def fetch(self, path, body=None):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=300) as response:
            return response.read().decode()

    def chat(self, **options):
        body = {
            "messages": [{"role": "user", "content": "abc"}],
            "max_tokens": 8,
            "ignore_eos": True,
        }
        return json.loads(self.fetch("/v1/chat/completions", body | options))

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        return Metrics([sample for family in families for sample in family.samples])

    def metric(self, name, /, **labels):
        samples = self.metrics().samples
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _serve_in_this_process(arguments, environment, log):
    def become_vllm(program, command, variables):
        from vllm.entrypoints.cli import main as vllm

        os.environ.clear()
        os.environ.update(variables)
        sys.argv = ["vllm", *command[command.index("serve") :]]
        vllm.main()

    with open(log, "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.clear()
    os.environ.update(environment)
    os.execve = become_vllm
    sys.exit(main(["serve", *arguments]))


@contextlib.contextmanager
def server(folder, *arguments, is_fresh=False, python=(sys.executable,)):
    """A fresh one starts as a user's does, with `python`. The others skip importing vLLM."""
    port = free_port()
    # It must choose the emulator by itself, and run as a server does.
    left_out = {*emulator.ENVIRONMENT, "VLLM_ENABLE_V1_MULTIPROCESSING"}
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": API_KEY}
    if emulator.requested():  # A fork saves importing vLLM again, but could not use CUDA.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    else:
        environment, is_fresh = os.environ | environment, True
    arguments = [*arguments, "--host", "127.0.0.1", "--port", str(port)]
    (log := folder / "server.log").write_text("")
    if is_fresh:
        command = [*python, "-m", "graft", "serve", *arguments]
        with log.open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        is_alive, wait = lambda: process.poll() is None, process.wait
    else:
        process = forks.CONTEXT.Process(
            target=_serve_in_this_process, args=(arguments, environment, log)
        )
        process.start()
        is_alive, wait = process.is_alive, process.join
    try:
        wait_until(lambda: "startup complete" in log.read_text() or not is_alive(), 600)
        assert is_alive(), log.read_text()
        yield Server(f"http://127.0.0.1:{port}", log)
    finally:
        process.terminate()
        wait()
