"""The compose files, as `docker compose config` resolves them."""

import itertools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from graft.launch.check import env_lines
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
    return resolve(*files, "--env-file", env_file, **variables)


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
    assert {target: volume["type"] for target, volume in base["volumes"].items()} == {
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


@pytest.mark.parametrize("env_file", [os.devnull, ROOT / ".env.example"])
def test_the_tree_overlay_mounts_its_folder_and_turns_it_on(env_file):
    tree = service(ROOT / "compose/tree.yaml", env_file=env_file, NODES="31")
    mount = tree["volumes"]["/opt/graft/experimental/tree"]
    assert Path(mount["source"]) == ROOT / "experimental/tree"
    variables = tree["environment"]
    assert variables["GRAFT_DEFAULT_PAIR"] == f"{tree['command'][0]} z-lab/Qwen3-8B-DFlash-b16"
    settings = replace(Settings.read(environ=variables), drafter=None)
    assert settings == Settings(tree="best-first", nodes=31, **ALWAYS)


def test_a_blank_drafter_stays_blank():
    tree = service(ROOT / "compose/tree.yaml", MODEL="a/b", DRAFTER="")
    assert Settings.read(environ=tree["environment"]).drafter is None


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, ("best-first", None)),
        ({"TREE=best-first": "TREE="}, (None, None)),
        ({"\nTRUNC=": "\nTRUNC=0.2"}, ("best-first", 0.2)),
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


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.env")), ids=lambda path: path.stem)
def test_a_recipe_gives_valid_settings_and_flags(recipe):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    files = re.search(r"COMPOSE_FILE=(.*)", recipe.read_text())[1].split(":")[1:]
    server = service(
        *(ROOT / file for file in files), env_file=recipe, HEAD="127.0.0.1", WORKER="1"
    )
    given = {name: value or "" for name, value in server["environment"].items()}
    settings = Settings.read(environ=given)
    assert (bool(settings.tree), bool(settings.trunc)) == (
        "tree" in str(files),
        "trunc" in str(files),
    )
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(server["command"])
    assert (flags.node_rank, flags.headless) == ((1, True) if flags.nnodes == 2 else (0, False))
