"""`graft serve`: the command that it builds, and the server that it becomes."""

import json
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from graft import emulator, experiments
from graft.cli import main
from graft.errors import GraftError
from graft.serve import build_command
from graft.settings import Settings


def test_the_printed_command_is_what_a_shell_would_run(models):
    settings = Settings(drafter=models.dflash, tree="best-first", nodes=31)
    command = build_command("my model; x", settings, ["-tp", "2"], emulate=False)
    *start, config, flag, value = shlex.split(str(command))
    assert start == [
        *("GRAFT_TREE=best-first", "GRAFT_NODES=31"),
        *("vllm", "serve", "my model; x", "--speculative-config"),
    ]
    assert json.loads(config) == {
        "method": "dflash",
        "model": models.dflash,
        "num_speculative_tokens": 4,
    }
    assert (flag, value) == ("-tp", "2")


def test_a_drafter_alone_is_stock_chain_speculation(models):
    command = build_command("m", Settings(drafter=models.standalone, depth=3), [], emulate=False)
    assert command.environment == {}
    assert json.loads(command.arguments[-1])["method"] == "draft_model"


def test_secrets_are_passed_on_but_not_printed():
    flags = ["--api-key", "one", "two", "--port", "1", "--hf_token=three"]
    command = build_command("m", Settings(), flags, emulate=False)
    assert command.arguments == ["serve", "m", *flags]
    assert str(command) == "vllm serve m --api-key HIDDEN HIDDEN --port 1 --hf-token=HIDDEN"


def test_two_drafters_are_refused():
    with pytest.raises(GraftError, match="--drafter and --speculative-config both"):
        build_command("m", Settings(drafter="d"), ["--speculative_config.method=x"], emulate=False)


def test_a_flags_value_is_not_taken_for_the_model(capsys):
    assert main(["serve", "--port", "8001", "model"]) == 1
    assert "Put MODEL before --port" in capsys.readouterr().err


def test_an_unmounted_experiment_is_refused_with_its_overlay(monkeypatch, capsys):
    monkeypatch.setattr(experiments, "available", tuple)
    assert main(["serve", "model", "--tree", "star"]) == 1
    assert "Add `-f compose/tree.yaml`" in capsys.readouterr().err


@pytest.mark.emulated
def test_the_server_answers_a_chat_through_a_tree(models, tmp_path, monkeypatch):
    for name in [*emulator.ENVIRONMENT, "VLLM_ENABLE_V1_MULTIPROCESSING"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # it must choose the emulator by itself
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    log = tmp_path / "log"

    def fetch(path, body=None):
        headers = {"Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read().decode()

    command = [sys.executable, "-m", "graft", "serve", models.dense, "--drafter", models.standalone]
    command += ["--tree", "star", "--width", "3", "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        chat = {
            "messages": [{"role": "user", "content": "abc"}],
            "max_tokens": 8,
            "ignore_eos": True,
        }
        reply = json.loads(fetch("/v1/chat/completions", chat))
        metrics = fetch("/metrics")
        fetch("/v1/chat/completions", chat | {"presence_penalty": 1})
        metrics_after_fallback = fetch("/metrics")
    finally:
        server.terminate()
        server.wait()

    steps, nodes = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics, re.M)[1])
        for name in ("drafts", "draft_tokens")
    )
    assert reply["usage"]["completion_tokens"] == 8
    assert nodes == 12 * steps > 0
    assert 'graft:chain_fallbacks_total{reason="penalties"} 1.0' in metrics_after_fallback
    assert "EMULATED" in log.read_text()
