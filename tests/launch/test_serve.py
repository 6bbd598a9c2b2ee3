"""Check the command that `graft serve` builds."""

import json
import os
import re
import shlex

import pytest

from graft import emulator, experiments
from graft.cli import main
from graft.errors import GraftError
from graft.launch.serve import build_command
from graft.patcher.plan import PINNED_VERSION
from graft.settings import Settings

GUARD = "--middleware graft.engine.api_key.Guard"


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
    assert command.arguments == ["serve", "m", *GUARD.split(), *flags]
    hidden = "--api-key HIDDEN HIDDEN --port 1 --hf-token=HIDDEN"
    assert str(command) == f"vllm serve m {GUARD} {hidden}"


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


@pytest.fixture
def serve(monkeypatch, capsys, tmp_path):
    """Return a function that gives vLLM's arguments and settings, or else the error."""
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda path, *command: started.append(command))

    def run(line):
        if main(["serve", *shlex.split(line)]):
            return capsys.readouterr().err
        argv, environment = started[-1]
        return " ".join(argv[argv.index("serve") + 1 :]), Settings.read(environ=environment).given()

    return run


@pytest.mark.parametrize(
    ("line", "arguments", "settings"),
    [
        ("--model m --port 1", "m --port 1", {}),
        ("--port 1 --model=m", "m --port 1", {}),
        ("--config my.yaml --port 1", "saved --port 1 --config my.yaml", {}),
        ("m --config=my.yaml", "m --config my.yaml", {}),
        ("--tree star m --max_nodes 15", "m", {"tree": "star", "max_nodes": 15}),
        ("m --chat-template '{{ a[1:] }}'", "m --chat-template {{ a[1:] }}", {}),
        ("m --stable-topk 0", "m", {}),
        ("m --stable_topk=False", "m", {}),
        ("m --no_stable_topk", "m", {}),
        ("--stable-topk 1 m", "m", {"stable_topk": True}),
        ("--stable-topk m", "m", {"stable_topk": True}),
    ],
)
def test_vllms_habits_work(serve, tmp_path, line, arguments, settings):
    (tmp_path / "my.yaml").write_bytes(b"\xef\xbb\xbfmodel: saved\r\n\r\nmax_model_len: 9\r\n")
    assert serve(line) == (arguments, settings)


def test_help_for_all_shows_our_flags_and_then_vllms(serve, capsys):
    assert serve("--help=all")[0] == "--help=all"
    assert "--max-nodes" in capsys.readouterr().out


def test_the_version_names_vllms_too(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(rf"graft [\d.]+, for vLLM {PINNED_VERSION}\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "saved", "cause"),
    [
        ("m --trunc 0.3 --trunc-log nope/x", "", "--trunc-log cannot write nope/x: there is no"),
        ("m --control .", "", "--control cannot write .: it is a folder"),
        ("m --control my.yaml/a/b", "", "there is no folder"),
        ("./nope", "", "The model ./nope does not exist"),
        ("m --drafter /nope", "", "--drafter /nope does not exist"),
        ("m --ssl-keyfile nope", "", "--ssl-keyfile names nope"),
        ("m --model n", "", "MODEL is m, and --model is n"),
        ('m --hf-overrides [{"a":1}]', "", "The JSON of --hf-overrides has lost its quotes"),
        ("--model", "", "--model needs a value"),
        ("--config nope.yaml", "", "--config cannot read nope.yaml"),
        ("--config my.yaml", "", "must hold lines such as"),
        ("--config my.yaml", "a: [", "--config cannot read my.yaml"),
        ("--config my.yaml", "port: 1", "Put MODEL"),
        ("m --config my.yaml", "max_nodes: 3", "Give --max-nodes on the command line"),
        ("m --config my.yaml --drafter d", "speculative_config: {}", "in my.yaml both set"),
        ("m --drafter d --speculative-c {}", "", "--drafter and --speculative-c both"),
        ("m --trunc 0.3 --live 4", "", "--live would leave --trunc 0.3 unused"),
    ],
)
def test_what_cannot_work_fails_at_once_and_leaves_no_file(serve, tmp_path, line, saved, cause):
    (tmp_path / "my.yaml").write_text(saved)
    assert cause in serve(line)
    assert [path.name for path in tmp_path.iterdir()] == ["my.yaml"]


@pytest.mark.parametrize(
    ("variables", "line", "settings"),
    [
        ({"GRAFT_TRUNC": "0.3"}, "m --live 4", {"trunc": 0, "live": 4}),
        ({"GRAFT_TRUNC": "0", "GRAFT_LIVE": "4"}, "m --trunc 0.3", {"trunc": 0.3}),
        ({"GRAFT_BAKED_FLAGS": "--live 4"}, "m", {"trunc": 0, "live": 4}),
    ],
)
def test_the_nearer_of_two_cuts_wins(serve, monkeypatch, variables, line, settings):
    for name, value in (variables | {"GRAFT_BAKED_EXPERIMENTS": "draft_trunc"}).items():
        monkeypatch.setenv(name, value)
    assert serve(line) == ("m", settings)


@pytest.mark.parametrize(
    "flags", ["--api-k S3", "--api_ke=S3", "--hf-t S3", "--watermark-config.key S3"]
)
def test_a_secret_is_hidden_however_its_flag_is_spelled(serve, capsys, flags):
    assert "S3" in serve(f"m {flags}")[0]
    assert "S3" not in capsys.readouterr().out


def test_a_setting_of_an_unmounted_experiment_is_refused(serve, monkeypatch):
    monkeypatch.setattr(experiments, "available", lambda: (experiments.named("tree"),))
    assert "Add `-f compose/branch_draft.yaml`" in serve("m --tree star --draft-path kernel")


def test_only_the_default_model_gets_the_default_drafter(serve, monkeypatch, models):
    monkeypatch.setenv("GRAFT_DEFAULT_PAIR", f"usual {models.dflash}")
    monkeypatch.setenv("GRAFT_DRAFTER", "")
    assert models.dflash in serve("usual")[0]
    assert serve("other")[0] == "other"
    assert serve("usual -sc {}")[0] == "usual -sc {}"


def test_the_stock_tag_boots_with_the_settings_of_a_tag_that_has_trees_built_in(
    serve, monkeypatch, capsys, models
):
    monkeypatch.setenv("GRAFT_BAKED_STOCK", "1")
    monkeypatch.setenv("GRAFT_NODES", "7")
    monkeypatch.setenv("GRAFT_DEPTH", "3")
    arguments, settings = serve(f"m --max-nodes 15 --drafter {models.dflash}")
    assert '"num_speculative_tokens": 3' in arguments and settings == {}
    assert "runs without --nodes, --max-nodes." in capsys.readouterr().out


@pytest.mark.parametrize("stock", ["0", "1"])
@pytest.mark.parametrize(
    ("variable", "line", "saved", "is_guarded"),
    [
        ("k", "m", "", True),
        ("", "m --api-key k", "", True),
        ("", "m --api_k=k", "", True),
        ("", "m --config my.yaml", "api_key: [k, l]", True),
        ("", "m --config my.yaml", "api-key: 0", True),
        ("", "m --api-server-count 2", "", False),
    ],
)
def test_a_key_brings_the_guard(
    serve, monkeypatch, tmp_path, stock, variable, line, saved, is_guarded
):
    (tmp_path / "my.yaml").write_text(saved)
    monkeypatch.setenv("GRAFT_BAKED_STOCK", stock)
    monkeypatch.setenv("VLLM_API_KEY", variable)
    assert (GUARD in serve(line)[0]) == is_guarded


def test_a_key_is_refused_with_a_frontend_that_takes_no_middleware(serve, monkeypatch, capsys):
    assert "--grpc server would answer without it" in serve("m --grpc --api-key k")
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert "Rust frontend would answer some routes" in serve("m --api-key k")
    assert serve("m")[0] == "m"
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    assert GUARD in serve("m --api-key k")[0]
    assert "VLLM_USE_RUST_FRONTEND=0 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "is_emulated"),
    [
        ("", True),
        ("-dp 2 -tp 2 --nnodes 1 --distributed-executor-backend mp", True),
        ("--data-parallel-size-local 2 --data-parallel-size 2", True),
        ("--data-parallel-size-local 0 --data-parallel-size 2", False),
        ("--data_parallel_size_l=0", False),
        ("-dp 4 -dpl 0", False),
        ("-dp 4 -dpl 2", False),
        ("--config my.yaml", False),
        ("-dp 2 -dpb ray", False),
        ("-dp 2 --data-parallel-rank 0", False),
        ("--distributed-executor-backend ray", False),
        ("-tp 2 -n 2", False),
        ("--headless", False),
    ],
)
def test_a_part_of_a_cluster_becomes_the_emulator_only_when_asked(
    serve, monkeypatch, capsys, tmp_path, flags, is_emulated
):
    (tmp_path / "my.yaml").write_text("data_parallel_size: 2\ndata_parallel_size_local: 0\n")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if k != "GRAFT_EMULATE"}
    )
    serve(f"m {flags}")
    assert ("TRITON_INTERPRET=1" in capsys.readouterr().out) == is_emulated == emulator.requested()
    os.environ["GRAFT_EMULATE"] = "1"
    serve(f"m {flags}")
    assert "TRITON_INTERPRET=1" in capsys.readouterr().out
