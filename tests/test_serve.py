"""`graft serve`: the command that it builds."""

import json
import os
import shlex

import pytest

from graft import experiments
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


@pytest.mark.parametrize(("flags", "expected"), [([], True), (["--no-stable-topk"], False)])
def test_the_images_default_top_k_can_be_turned_off(monkeypatch, flags, expected):
    started = []
    monkeypatch.setenv("GRAFT_STABLE_TOPK", "1")
    monkeypatch.setattr(os, "execve", lambda path, argv, environment: started.append(environment))
    assert main(["serve", "model", *flags]) == 0
    assert bool(Settings.read(environ=started[0]).stable_topk) == expected


@pytest.mark.parametrize(
    ("image", "printed"),
    [
        ({}, "GRAFT_TREE=best-first GRAFT_NODES=7 GRAFT_TRUNC=0.3"),
        ({"GRAFT_NODES": "15", "GRAFT_TREE": ""}, "GRAFT_TREE=best-first GRAFT_NODES=15"),
        ({"GRAFT_BAKED_STOCK": "1"}, "stock vLLM, so it runs without --tree, --nodes, --trunc."),
    ],
)
def test_what_a_tag_has_baked_in_is_the_default(monkeypatch, capsys, image, printed):
    baked = {"GRAFT_BAKED_EXPERIMENTS": "tree draft_trunc", "GRAFT_BAKED_FLAGS": "--nodes 7 -tp 2"}
    for name, value in (baked | image).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.execve", lambda *command: None)
    assert main(["serve", "model", "--port", "1"]) == 0
    output = capsys.readouterr().out
    assert printed in output and "serve model -tp 2 --port 1" in output
