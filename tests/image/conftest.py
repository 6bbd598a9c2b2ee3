"""A Docker engine, a stand-in base in it, and a copy of the checkout that is set up to use both."""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from graft import emulator
from tests.image import stand_in
from tests.servers import API_KEY, Server, free_port, wait_until

ROOT = Path(__file__).parents[2]


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def docker(pytestconfig):
    if not pytestconfig.option.private_docker and succeeds("docker", "info"):
        yield
        return
    with (
        tempfile.TemporaryDirectory() as folder,  # short, as a socket's path must be
        mock.patch.dict(
            os.environ, DOCKER_HOST=f"unix://{folder}/docker.sock", DOCKER_BUILDKIT="0"
        ),
        Path(folder, "log").open("w+") as log,
    ):
        command = [
            "unshare",
            "--mount",
            "sh",
            Path(__file__).with_name("private_engine.sh"),
            folder,
        ]
        engine = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(lambda: engine.poll() is not None or succeeds("docker", "info"))
            assert engine.poll() is None, Path(log.name).read_text()
            yield
        finally:
            engine.terminate()
            engine.wait()


@dataclass
class Checkout:
    folder: Path
    prefix: str  # of this run's tags
    server: Server

    def run(self, *command, check=True, **variables):
        inherited = {k: v for k, v in os.environ.items() if k not in emulator.ENVIRONMENT}
        environment = inherited | {"MAKEFLAGS": "", "VLLM_API_KEY": API_KEY} | variables
        result = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0 or not check, (result.stdout + result.stderr)[-6000:]
        return result

    def make_image(self, name, *settings, check=True):
        base = f"BASE_IMAGE=graft:{self.prefix}-base"
        return self.run("make", "image", f"TAG={self.prefix}-{name}", base, *settings, check=check)

    def compose(self, *words, overlays=(), tag="plain", **options):
        files = ["compose.yaml", *(f"compose/{name}.yaml" for name in overlays), *_ALWAYS]
        variables = {"TAG": f"{self.prefix}-{tag}", "COMPOSE_FILE": ":".join(files)}
        return self.run("docker", "compose", *words, **variables, **options)

    def container(self):
        name = self.compose("ps", "--all", "--quiet", "vllm").stdout.strip()
        return json.loads(self.run("docker", "inspect", name).stdout)[0]

    def up(self, **options):
        if self.compose("up", "--wait", "--no-build", check=False, **options).returncode:
            pytest.fail(self.compose("logs", "--tail", "25").stdout)


_ALWAYS = ["compose/no_gpu.yaml", "stand_in.yaml"]
_STAND_IN = """
services:
  vllm:
    network_mode: host  # a private engine has no bridge
    ports: !reset []
    environment:
      VLLM_HOST_IP: 127.0.0.1
      VLLM_NO_USAGE_STATS: "1"
      VLLM_WORKER_MULTIPROC_METHOD: fork  # saves importing vLLM again
      OMP_NUM_THREADS: "1"
    healthcheck: {{test: {health}, interval: 2s}}
    volumes: {volumes}
"""


@pytest.fixture(scope="session")
def checkout(docker, models, tmp_path_factory):
    folder, prefix = tmp_path_factory.mktemp("image") / "checkout", f"test-{uuid.uuid4().hex[:8]}"
    left_out = shutil.ignore_patterns(".venv", ".kit", ".tools", ".env", "*_cache", "control.yaml*")
    shutil.copytree(ROOT, folder, ignore=left_out)
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    volumes = [
        f"{each}:{stand_in.SITE_IN_IMAGE / each.name}:ro" for each in stand_in.mounted_packages()
    ]
    health = ["CMD", "python3", "-c", f"import urllib.request as u; u.urlopen('{url}/health')"]
    (folder / "stand_in.yaml").write_text(
        _STAND_IN.format(health=health, volumes=json.dumps(volumes))
    )
    settings = {
        "COMPOSE_PROJECT_NAME": prefix,
        "COMPOSE_FILE": ":".join(["compose.yaml", *_ALWAYS]),
        "MODELS_DIR": models.folder,
        "MODEL": models.moe,
        "DRAFTER": models.dflash,
        "VLLM_ARGS": f"--host 127.0.0.1 --port {port} --kv-cache-memory-bytes 20000000",
        "API_KEY": API_KEY,
    }
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    checkout = Checkout(folder, prefix, Server(url, Path(os.devnull)))
    stand_in.build(f"graft:{prefix}-base", folder.with_name("root"))
    try:
        checkout.make_image("plain")
        yield checkout
    finally:
        checkout.compose("down", "--volumes")
        tags = checkout.run("docker", "images", f"graft:{prefix}-*", "--format", "graft:{{.Tag}}")
        checkout.run("docker", "rmi", *tags.stdout.split())
