"""No option of vLLM's engine reaches graft without someone having judged it."""

import dataclasses
import typing
from collections import Counter
from pathlib import Path

import yaml
from vllm.config import VllmConfig

CLASSED = yaml.safe_load(Path(__file__).with_name("vllm_options.yaml").read_text())
# What these hold is not listed: graft refuses the whole feature, or it only describes weights.
CLOSED = {
    *("amd_kernels", "aux_output_config", "diffusion_config", "engram_config", "eplb_config"),
    *("fault_tolerance_config", "hisparse_config", "pooler_config", "quantization_config"),
    "watermark_config",
}


def configs_in(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from configs_in(argument)


def options_of(config):
    options = set()
    for field in dataclasses.fields(config):
        if field.init and not field.name.startswith("_"):
            options.add(f"{config.__name__}.{field.name}")
            for inner in () if field.name in CLOSED else configs_in(field.type):
                options |= options_of(inner)
    return options


def classed():
    return Counter(
        f"{config}.{name}"
        for config, groups in CLASSED.items()
        for names in groups.values()
        for name in names
    )


def test_every_option_is_classed_once():
    assert sorted(options_of(VllmConfig) - classed().keys()) == [], "add to vllm_options.yaml"
    assert sorted(classed().keys() - options_of(VllmConfig)) == [], "vLLM no longer has these"
    assert set(classed().values()) == {1}
    assert {group for groups in CLASSED.values() for group in groups} == {
        "refused",
        "followed",
        "unrelated",
    }


def test_a_new_option_of_an_inner_config_is_found():
    inner = dataclasses.make_dataclass("CacheConfig", [("new", int)])
    outer = dataclasses.make_dataclass("VllmConfig", [("cache_config", inner | None)])
    assert options_of(outer) - classed().keys() == {"CacheConfig.new"}
