"""The compose files, as `docker compose config` resolves them."""

import itertools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import pytest

from graft import emulator
from graft.cli import main
from graft.launch import check, compose
from graft.launch.check import env_lines
from graft.launch.options import Options
from graft.patcher.plan import PINNED_VERSION
from graft.settings import Settings

ROOT = Path(__file__).parent.parent
ALWAYS = {"stable_topk": True, "control": "/control/control.yaml"}
OVERLAYS = sorted(ROOT.glob("compose/*.yaml"))


@pytest.fixture(scope="module", autouse=True)
def compose_is_installed():
    version = ["docker", "compose", "version"]
    if not shutil.which("docker") or subprocess.run(version, capture_output=True).returncode:
        pytest.skip("needs docker compose")


def service(*overlays, env_file=os.devnull, **variables):
    files = [word for path in (ROOT / "compose.yaml", *overlays) for word in ("-f", path)]
    return resolve(*files, COMPOSE_ENV_FILES=str(env_file), **variables)


def resolve(*flags, folder=None, **variables):
    inherited = {
        name: os.environ[name] for name in {"PATH", "HOME", "DOCKER_CONFIG"} & {*os.environ}
    }
    command = ["docker", "compose", *flags, "config", "--format", "json"]
    resolved = json.loads(subprocess.check_output(command, env=inherited | variables, cwd=folder))
    result = resolved["services"]["vllm"]
    result["volumes"] = {volume["target"]: volume for volume in result["volumes"]}
    return result


def test_the_base_has_a_gpu_a_local_port_lasting_caches_and_no_experiment():
    base = service()
    assert base["build"]["args"]["BASE_IMAGE"] == f"vllm/vllm-openai:v{PINNED_VERSION}"
    assert base["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [(port["host_ip"], port["published"]) for port in base["ports"]] == [
        ("127.0.0.1", "8000")
    ]
    assert "/health" in base["healthcheck"]["test"][-1]
    assert base["restart"] == "on-failure:3"
    mounts = {to: each for to, each in base["volumes"].items() if each["source"] != os.devnull}
    assert {target: volume["type"] for target, volume in mounts.items()} == {
        "/root/.cache/huggingface": "volume",
        "/root/.cache/vllm": "volume",
        "/root/.triton": "volume",
        "/control": "bind",
    }
    assert Settings.read(environ=base["environment"]) == Settings(**ALWAYS)


def test_the_users_values_reach_the_server():
    base = service(MODEL="a/b", VLLM_ARGS="""-tp 2 -cc '{"mode": 0}'""", API_KEY="s3$cret x")
    assert base["command"] == ["a/b", "-tp", "2", "-cc", '{"mode": 0}']
    assert base["environment"]["VLLM_API_KEY"] == "s3$$cret x"  # as config prints a literal $


@pytest.mark.parametrize(
    ("env_file", "kind"), [(os.devnull, "best-first"), (ROOT / ".env.example", "auto")]
)
def test_the_tree_overlay_mounts_its_folder_and_turns_it_on(env_file, kind):
    tree = service(ROOT / "compose/tree.yaml", env_file=env_file, NODES="31")
    mount = tree["volumes"]["/opt/graft/experimental/tree"]
    assert Path(mount["source"]) == ROOT / "experimental/tree"
    variables = tree["environment"]
    assert variables["GRAFT_DEFAULT_PAIR"] == f"{tree['command'][0]} z-lab/Qwen3-8B-DFlash-b16"
    settings = replace(Settings.read(environ=variables), drafter=None)
    assert settings == Settings(tree=kind, nodes=31, **ALWAYS)


def test_a_blank_drafter_stays_blank():
    tree = service(ROOT / "compose/tree.yaml", MODEL="a/b", DRAFTER="")
    assert Settings.read(environ=tree["environment"]).drafter is None


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, ("auto", None)),
        ({"TREE=auto": "TREE="}, (None, None)),
        ({"\nTRUNC=": "\nTRUNC=0.2"}, ("auto", 0.2)),
    ],
)
def test_with_no_flags_compose_serves_what_the_env_file_says(tmp_path, edits, expected):
    text = (ROOT / ".env.example").read_text()
    for old, new in edits.items():
        text = text.replace(old, new)
    (tmp_path / ".env").write_text(text)
    for name in ("compose.yaml", "compose"):
        (tmp_path / name).symlink_to(ROOT / name)
    settings = Settings.read(environ=resolve(folder=tmp_path)["environment"])
    assert (settings.tree, settings.trunc) == expected


@pytest.mark.parametrize("name", ["API_KEY", "VLLM_API_KEY"])
def test_either_name_of_the_api_key_protects_the_server(tmp_path, name):
    (tmp_path / ".env").write_text(f"{(ROOT / '.env.example').read_text()}{name}=secret\n")
    assert service(env_file=tmp_path / ".env")["environment"]["VLLM_API_KEY"] == "secret"


def test_the_lines_that_check_prints_reach_the_server_as_text(tmp_path):
    words = ["--chat-template", "a $HOME 'b' \"c\" \\n # d", "-cc", '{"mode": 0}']
    (tmp_path / ".env").write_text(env_lines({"MODEL": "m", "VLLM_ARGS": shlex.join(words)}))
    command = service(env_file=tmp_path / ".env")["command"]
    assert [word.replace("$$", "$") for word in command] == ["m", *words]


def test_the_truncation_overlay_mounts_its_folder_and_turns_it_on():
    trunc = service(ROOT / "compose/draft_trunc.yaml", DRAFTER="d")
    mount = trunc["volumes"]["/opt/graft/experimental/draft_trunc"]
    assert Path(mount["source"]) == ROOT / "experimental/draft_trunc"
    assert Settings.read(environ=trunc["environment"]) == Settings(drafter="d", trunc=0.3, **ALWAYS)


def test_overlays_stack_in_any_order(tmp_path):
    own = tmp_path / "own.yaml"
    own.write_text("services: {vllm: {environment: {OWN: '1'}, volumes: ['./docs:/docs']}}")
    orders = random.Random(0).sample([*itertools.permutations([*OVERLAYS, own])], 12)
    first, *others = (service(*order) for order in orders)
    assert all(other == first for other in others)
    assert {"OWN", "GRAFT_TREE", "GRAFT_TRUNC"} <= first["environment"].keys()


def overlays_of(recipe):
    return re.search(r"COMPOSE_FILE=(.*)", recipe.read_text())[1].split(":")[1:]


def recipe_service(recipe):
    files = (ROOT / file for file in overlays_of(recipe))
    return service(*files, env_file=recipe, HEAD="127.0.0.1", WORKER="1")


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.env")), ids=lambda path: path.stem)
def test_a_recipe_gives_valid_settings_and_flags(recipe):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    files, server = overlays_of(recipe), recipe_service(recipe)
    given = {name: value or "" for name, value in server["environment"].items()}
    settings = Settings.read(environ=given)
    assert (bool(settings.tree), bool(settings.trunc)) == (
        "tree" in str(files),
        "trunc" in str(files),
    )
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(server["command"])
    assert (flags.node_rank, flags.headless) == ((1, True) if flags.nnodes == 2 else (0, False))


@pytest.fixture
def boot(tmp_path, monkeypatch, capsys):
    """From a .env to vLLM's arguments and environment, or else the error. A GPU is there."""
    started = []
    monkeypatch.setattr(os, "execve", lambda path, *command: started.append(command))
    monkeypatch.setattr(emulator, "needed", lambda: False)
    monkeypatch.setattr(compose, "_CONFIG", str(tmp_path / "vllm.yaml"))
    for name in ("compose.yaml", "compose"):
        (tmp_path / name).symlink_to(ROOT / name)

    def run(text, **shell):
        (tmp_path / ".env").write_bytes(text.encode())
        server = resolve(folder=tmp_path, **shell)
        command = [word.replace("/etc/graft", str(tmp_path)) for word in server["command"]]
        variables = server["environment"] | {"GRAFT_CONTROL": str(tmp_path / "control.yaml")}
        with mock.patch.dict(os.environ, variables, clear=True):
            if main(["serve", *command]):
                return capsys.readouterr().err
        argv, environment = started[-1]
        del environment["GRAFT_CONTROL"], environment["GRAFT_COMPOSE_COMMAND"]
        return argv[argv.index("serve") + 1 :], environment

    return run


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", " \r\n\r\n")])
def test_the_users_variables_reach_vllm_and_ours_and_blank_ones_do_not(boot, start, line_end):
    theirs = {
        "NCCL_DEBUG": "INFO",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "VLLM_LOGGING_LEVEL": "DEBUG",
    }
    text = (ROOT / ".env.example").read_text() + env_lines(theirs) + "\nVLLM_PORT=\nDRAFTER=\n"
    text += "MODEL=m\nVLLM_ARGS=-tp 2\nAPI_KEY=key\nNODES=7\n"
    ours = {"GRAFT_TREE": "auto", "GRAFT_NODES": "7", "GRAFT_STABLE_TOPK": "True"}
    arguments, environment = boot(start + text.replace("\n", line_end))
    del environment["GRAFT_DEFAULT_PAIR"]
    assert arguments == ["m", "--middleware", "graft.engine.api_key.Guard", "-tp", "2"]
    assert environment == theirs | ours | {"VLLM_API_KEY": "key"}


def test_no_name_that_the_compose_files_read_is_left_for_vllm():
    files = [ROOT / "compose.yaml", *OVERLAYS, *ROOT.glob("recipes/*.env")]
    names = {name for path in files for name in re.findall(r"\$\{(\w+)", path.read_text())}
    with mock.patch.dict(
        os.environ, dict.fromkeys([*names, "GRAFT_COMPOSE_COMMAND"], "1"), clear=True
    ):
        compose.clean_environment()
        left = {name for name in os.environ if not name.startswith(("GRAFT_", "COMPOSE_"))}
    assert left == {"HF_TOKEN", "VLLM_API_KEY"}


def test_a_name_alone_takes_the_shells_value(boot):
    environment = boot("NCCL_DEBUG\n", NCCL_DEBUG="INFO", NCCL_ALGO="Ring")[1]
    assert environment == {"NCCL_DEBUG": "INFO", "GRAFT_STABLE_TOPK": "True"}


def test_the_settings_full_names_work_too(boot):
    text = "MODEL=m\nCOMPOSE_FILE=compose.yaml:compose/tree.yaml\nGRAFT_TREE=star\nGRAFT_WIDTH=2"
    settings = Settings.read(environ=boot(f"{text}\nGRAFT_STABLE_TOPK=0")[1])
    assert settings == Settings(tree="star", width=2)


@pytest.mark.parametrize(
    "value",
    [
        """--limit-mm-per-prompt '{"image": 2}' -tp 2""",
        """"--limit-mm-per-prompt '{\\"image\\": 2}'\n  -tp 2\"""",
    ],
)
def test_json_keeps_its_quotes(boot, value):
    expected = ["m", "--limit-mm-per-prompt", '{"image": 2}', "-tp", "2"]
    assert boot(f"MODEL=m\nVLLM_ARGS={value}")[0] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('VLLM_ARGS=-cc {"mode":0}', "The JSON of -cc has lost its quotes"),
        ("""VLLM_ARGS='--hf-overrides={"a": 0}'""", "The JSON of --hf-overrides has lost"),
        ('VLLM_ARGS="-tp 2 \\\n -dp 2"', "ends in a backslash"),
        ("VLLM_ARGS=-tp\xa02", "holds '\\xa0', which looks like a space"),
        ("MODEL=m\rAPI_KEY=key\r", "end in a lone CR"),
    ],
)
def test_what_compose_misreads_is_refused_with_the_cause(boot, text, cause):
    assert cause in boot(text)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--gpu", "L4"], ("m", "d", ["-cc", '{"mode": 0}'])),
        (["other"], ("other", None, [])),
    ],
)
def test_check_takes_the_env_files_command_when_it_is_given_no_model(monkeypatch, words, expected):
    asked = []
    monkeypatch.setattr(check, "run", lambda *given: asked.append(Options.read(*given[:2])))
    server = service(MODEL="m", VLLM_ARGS="""--drafter d -cc '{"mode": 0}'""")
    with mock.patch.dict(os.environ, server["environment"]):
        main(["check", *words])
    assert (asked[0].model, asked[0].settings.drafter, asked[0].vllm_flags) == expected


def test_flags_that_compose_drops_are_reported(boot, capsys):
    assert boot("MODEL=m\nVLLM_ARGS=--x '<b>' --c d;e -tp 2")[0] == ["m", "--x", "<b>", "--c", "d"]
    assert "from its first bare ; on" in capsys.readouterr().err


def test_a_gpu_that_is_not_there_is_refused_and_not_emulated(boot, monkeypatch):
    monkeypatch.setattr(emulator, "needed", lambda: True)
    assert "CUDA_VISIBLE_DEVICES is '9'" in boot("CUDA_VISIBLE_DEVICES=9")
    assert boot("CUDA_VISIBLE_DEVICES=")[1]["GRAFT_EMULATE"] == "1"


def test_models_and_loras_keep_their_paths_and_the_config_is_found_from_the_checkout():
    mounts = service(MODELS_DIR="/srv/my models", LORAS_DIR="/srv/a", VLLM_CONFIG="./my.yaml")
    assert {
        to: each["source"] for to, each in mounts["volumes"].items() if each.get("read_only")
    } == {
        "/srv/my models": "/srv/my models",
        "/srv/a": "/srv/a",
        "/etc/graft/vllm.yaml": str(ROOT / "my.yaml"),
    }


def test_a_config_gives_way_to_the_published_port_and_must_name_the_same_model(boot, tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("model: m\nhost: 127.0.0.1\nport: 9000\n")
    text = "VLLM_CONFIG=vllm.yaml\nMODEL=m\n"
    assert boot(text)[0] == ["m", "--host", "0.0.0.0", "--port", "8000", "--config", str(config)]
    on_host = boot(f"{text}COMPOSE_FILE=compose.yaml:compose/host_network.yaml", VLLM_HOST_IP="")
    assert on_host[0] == ["m", "--config", str(config)]
    assert "MODEL is Qwen/Qwen3-8B, and VLLM_CONFIG names the model m" in boot(f"{text}MODEL=")


def test_the_health_check_goes_past_a_proxy(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        script = service()["healthcheck"]["test"][-1].replace("8000", str(server.server_port))
        proxy = {"http_proxy": f"http://127.0.0.1:{server.server_port}"}  # which would answer 404

        def is_healthy():
            command = [sys.executable, "-c", script]
            return subprocess.run(command, env=proxy, capture_output=True).returncode == 0

        assert not is_healthy()
        (tmp_path / "health").touch()
        assert is_healthy()
        server.shutdown()
