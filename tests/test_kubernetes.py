"""The Kubernetes example, against Kubernetes' own schemas and the parsers of graft and vLLM."""

import os
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from graft.cli import main
from graft.control.parser import override, parse
from graft.settings import Settings

FOLDER = Path(__file__).parent.parent / "kubernetes"
TEXT, CANARY = ((FOLDER / name).read_text() for name in ("graft.yaml", "canary.yaml"))
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all(TEXT)}
POD = OBJECTS["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
VARIABLES = {each["name"]: each.get("value") for each in CONTAINER["env"]}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_strict_schema(version):
    for each in (*OBJECTS.values(), *yaml.safe_load_all(CANARY)):
        assert kubernetes_validate.validate(each, version, strict=True) == version


def test_the_schema_refuses_a_misspelled_field():
    objects = yaml.safe_load_all(TEXT.replace("failureThreshold", "failureTreshold"))
    with pytest.raises(kubernetes_validate.ValidationError, match="failureTreshold"):
        for each in objects:
            kubernetes_validate.validate(each, "1.37", strict=True)


def test_the_objects_name_each_other():
    labels = POD["metadata"]["labels"]
    assert OBJECTS["Deployment"]["spec"]["selector"]["matchLabels"] == labels
    assert OBJECTS["Service"]["spec"]["selector"] == {"app": labels["app"]}
    assert OBJECTS["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    volumes = {each["name"]: each for each in POD["spec"]["volumes"]}
    assert {each["name"] for each in CONTAINER["volumeMounts"]} == volumes.keys()

    control = Path(VARIABLES["GRAFT_CONTROL"])
    (mount,) = (each for each in CONTAINER["volumeMounts"] if each["name"] == "control")
    assert Path(mount["mountPath"]) == control.parent and "subPath" not in mount
    assert volumes["control"]["configMap"]["name"] == OBJECTS["ConfigMap"]["metadata"]["name"]
    assert list(OBJECTS["ConfigMap"]["data"]) == [control.name]


def test_the_canary_differs_only_in_its_tag_its_number_and_its_names():
    as_stable = CANARY.replace("graft-canary", "graft").replace("graft:canary", "graft:trees")
    as_stable = as_stable.replace("canary", "stable").replace("replicas: 1", "replicas: 2")
    assert list(yaml.safe_load_all(as_stable)) == [OBJECTS["ConfigMap"], OBJECTS["Deployment"]]


@pytest.mark.emulated
def test_the_baked_tag_takes_the_arguments_and_the_control_file(monkeypatch, tmp_path, models):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    started = []
    monkeypatch.setattr(os, "execve", lambda path, *command: started.append(command))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, name, **hub: f"{models.dflash}/{name}"
    )
    monkeypatch.setenv("GRAFT_BAKED_EXPERIMENTS", re.search(r"EXPERIMENTS=(\w+)", TEXT)[1])
    monkeypatch.setenv("GRAFT_CONTROL", str(tmp_path / "control.yaml"))
    assert main(["serve", *CONTAINER["args"]]) == 0

    ((argv, environment),) = started
    flags = make_arg_parser(FlexibleArgumentParser()).parse_args(argv[argv.index("serve") + 1 :])
    assert flags.speculative_config["method"] == "dflash"
    assert flags.default_chat_template_kwargs == {"enable_thinking": False}
    draining = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + flags.shutdown_timeout
    assert 300 < draining < POD["spec"]["terminationGracePeriodSeconds"]
    assert flags.max_model_len > 0, "or else the replicas may accept different lengths"
    assert CONTAINER["ports"] == [{"name": "http", "containerPort": flags.port}]
    probes = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert probes == [{"path": "/health", "port": "http"}] * 3
    assert OBJECTS["Service"]["spec"]["ports"][0]["targetPort"] == "http"

    boot = Settings.read(environ=environment | {"GRAFT_NODES": "auto", "GRAFT_MAX_NODES": "63"})
    content = OBJECTS["ConfigMap"]["data"]["control.yaml"].encode()
    assert (boot.tree, override(boot, parse(content)).nodes) == ("best-first", "auto")
