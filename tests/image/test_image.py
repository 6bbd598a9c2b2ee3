"""The Dockerfile and the compose files in a real engine, on the emulator."""

import json
import re
import shutil
import sys

import pytest

from graft.patcher.patch import shipped_patches
from graft.patcher.plan import PINNED_VERSION
from tests.engines import engine, greedy, thorough
from tests.image import stand_in
from tests.image.conftest import ROOT
from tests.servers import wait_until

pytestmark = pytest.mark.image

EXPERIMENTS = sorted(path.parent.name for path in ROOT.glob("experimental/*/__init__.py"))
COUNTERS = {"tree": "graft:nodes_verified_total", "draft_trunc": "graft:dead_drafts_total"}
GRAFT = (sys.executable, "-P", "-m", "graft")


@pytest.fixture(scope="module")
def answers(models, checkout):
    """Checks that the server answers as the model does with no speculation."""
    with engine(models.moe) as plain:
        expected = plain.generate(["abc"], greedy(8)).outputs[0].text

    def check():
        assert checkout.server.chat(temperature=0)["choices"][0]["message"]["content"] == expected

    return check


def labels(checkout, name):
    image = checkout.run("docker", "inspect", f"graft:{checkout.prefix}-{name}").stdout
    return json.loads(image)[0]["Config"]["Labels"]


@pytest.mark.parametrize(
    "overlays",
    [[], EXPERIMENTS[:1], *(thorough([each]) for each in EXPERIMENTS[1:]), EXPERIMENTS],
    ids=str,
)
def test_each_set_of_overlays_answers_and_the_others_are_absent(
    checkout, answers, models, overlays
):
    is_branching = overlays == ["branch_draft"]
    checkout.up(
        overlays=overlays, **({"DRAFTER": models.standalone, "WIDTH": "2"} if is_branching else {})
    )
    answers()
    assert checkout.server.metric("vllm:spec_decode_num_drafts_total") > 0
    assert checkout.server.metric("graft:setting", name="width") == is_branching
    mounted = {*overlays, "tree"} if is_branching else {*overlays}
    assert {name for name in COUNTERS if checkout.server.metric(COUNTERS[name])} == mounted & {
        *COUNTERS
    }
    listing = "import os; print(*os.listdir('/opt/graft/experimental'))"
    present = checkout.compose("exec", "-T", "vllm", "python3", "-c", listing).stdout.split()
    assert {*present} & {*EXPERIMENTS} == mounted


def test_the_control_file_works_live_and_outlasts_a_clean_stop(checkout, answers):
    def live():
        return checkout.server.metric("graft:control_value", name="live")

    checkout.up(overlays=EXPERIMENTS)
    (checkout.folder / "control/control.yaml").write_text("live 2\n")
    wait_until(lambda: live() == 2, 20)
    checkout.compose("exec", "-T", "vllm", "graft", "ctl", "nodes", "7")
    answers()

    checkout.compose("stop")
    assert json.loads(checkout.compose("ps", "--all", "--format", "json").stdout)["ExitCode"] == 0
    assert "Traceback" not in checkout.compose("logs").stdout
    checkout.up(overlays=EXPERIMENTS)
    answers()
    assert "live: 2, nodes: 7" in checkout.run(*GRAFT, "ctl").stdout
    checkout.run(*GRAFT, "ctl", "reset")


def test_an_experiment_that_is_not_mounted_is_refused(checkout):
    refused = checkout.compose("run", "--rm", "-T", "vllm", "model", "--tree", "star", check=False)
    assert refused.returncode == 1 and "Add `-f compose/tree.yaml`" in refused.stderr


def test_the_selftest_runs_in_the_image_and_says_what_is_not_mounted(checkout):
    command = ("run", "--rm", "-T", "--entrypoint", "graft", "vllm", "selftest")
    report = checkout.compose(*command, "top-k", "attention").stdout
    assert report.startswith("# graft selftest: passed") and "| top-k" in report
    assert "attention did not run. Add `-f compose/tree.yaml`." in report


def test_a_refused_boot_fails_the_wait_and_is_given_up(checkout):
    assert checkout.compose("up", "--wait", "--no-build", check=False, DEPTH="none").returncode
    wait_until(lambda: checkout.container()["State"]["Status"] == "exited", 60)
    assert checkout.container()["RestartCount"] == 3
    assert "GRAFT_DEPTH must be a whole number" in checkout.compose("logs").stdout


def test_a_users_files_and_variables_are_served_and_a_dead_engine_is_restarted(
    checkout, models, tmp_path
):
    adapter = shutil.copytree(models.lora, tmp_path / "loras/mine")
    (checkout.folder / "my.yaml").write_bytes(
        b"\xef\xbb\xbfserved-model-name: saved\r\n\r\nenable-lora: true\r\nport: 1\r\n"
    )
    lora = json.dumps({"name": "my lora", "path": str(adapter)})
    (env_file := tmp_path / "my.env").write_text(
        (checkout.folder / ".env").read_text()
        + f"MODEL={models.dense}\nDRAFTER=\nLORAS_DIR={adapter.parent}\nVLLM_CONFIG=./my.yaml\n"
        + f"VLLM_ARGS=${{VLLM_ARGS}} --fail-on-environ-validation --lora-modules '{lora}'\n"
        + "VLLM_LOGGING_PREFIX=mine:\nVLLM_PORT=\n"
    )
    checkout.up(COMPOSE_ENV_FILES=str(env_file))
    answers = [checkout.server.chat(model=name, temperature=0) for name in ("saved", "my lora")]
    assert answers[0]["choices"] != answers[1]["choices"]
    log = checkout.compose("logs").stdout
    assert "mine:(EngineCore" in log

    engine_id = re.search(r"EngineCore pid=(\d+)", log)[1]
    checkout.compose("exec", "-T", "vllm", "sh", "-c", f"kill -9 {engine_id}")
    wait_until(lambda: checkout.container()["RestartCount"] == 1, 60)


def test_graft_ab_switches_between_a_stock_and_a_baked_tag_and_back(checkout):
    checkout.make_image("stock", "STOCK=1")
    built_in = """--nodes 7 --served-model-name 'my tree' --hf-overrides '{"a b": 2}'"""
    checkout.make_image("baked", "EXPERIMENTS=tree", f"FLAGS={built_in}")
    commit = checkout.run("git", "rev-parse", "HEAD").stdout.strip()
    baked, stock = labels(checkout, "baked"), labels(checkout, "stock")
    assert baked["org.opencontainers.image.revision"].startswith(commit)
    assert (baked["graft.vllm"], baked["graft.patches"].split()) == (
        PINNED_VERSION,
        sorted(shipped_patches()),
    )
    assert (stock["graft.patches"], baked["graft.experiments"]) == ("", "tree")

    checkout.compose("down")
    (checkout.folder / "prompts.txt").write_text("abc\ngfe\n")
    flags = f"--url {checkout.server.url} --prompts prompts.txt --rounds 2 --concurrency 1 --out ab"
    tags = [f"{checkout.prefix}-{name}" for name in ("stock", "baked")]
    checkout.run(
        *GRAFT, "ab", *tags, *flags.split(), "--requests", "2", "--max-tokens", "8", check=False
    )
    results = json.loads((checkout.folder / "ab/ab.json").read_text())
    assert [side["settings"].get("nodes") for side in results["sides"]] == [None, "7"]
    assert [side["model"] == "my tree" for side in results["sides"]] == [False, True]
    assert (results["outputs"]["equal"], results["failed"]) == (2, [0, 0])
    assert checkout.compose("ps", "--quiet").stdout == ""


@pytest.mark.parametrize(
    ("edit", "file", "cause"),
    [
        (
            "s/self.prepare_attn/self.prepare_all/",
            "vllm/v1/worker/gpu/model_runner.py",
            "before_forward",
        ),
        ("s/^/import_lost_library#/", "cuda/core/__init__.py", "import_lost_library"),
    ],
)
def test_a_drifted_vllm_or_a_broken_cuda_core_fails_the_build(
    checkout, tmp_path, edit, file, cause
):
    step = f"RUN sed -i '{edit}' {stand_in.SITE_IN_IMAGE / file}"
    (tmp_path / "Dockerfile").write_text(f"FROM graft:{checkout.prefix}-base\n{step}")
    drifted = f"graft:{checkout.prefix}-drifted-{cause}"
    checkout.run("docker", "build", "--tag", drifted, tmp_path)
    failed = checkout.make_image("never", f"BASE_IMAGE={drifted}", check=False)
    assert failed.returncode and cause in failed.stdout + failed.stderr


def test_an_unknown_experiment_fails_the_build(checkout):
    failed = checkout.make_image("never", "EXPERIMENTS=oak", check=False)
    assert failed.returncode and "'oak'" in failed.stdout + failed.stderr
