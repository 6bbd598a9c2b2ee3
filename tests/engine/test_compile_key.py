"""A setting that leaves the compiled model as it is does not make vLLM compile it again."""

import pytest
from vllm import EngineArgs

from graft.launch.drafter import speculative_config
from tests.engines import with_settings

pytestmark = pytest.mark.emulated

BASE = {"tree": "best-first", "trunc": 0.3}
# The limits on graphs follow the tree's size unless they are given.
GRAPHS = {"max_decode_cudagraph_capture_requests": 4}


def key_of(models, settings, depth=4):
    chain = speculative_config(models.moe, models.dflash, depth)
    arguments = EngineArgs(models.moe, speculative_config=chain, compilation_config=dict(GRAPHS))
    with with_settings(**settings):
        return arguments.create_engine_config().compile_factors()


def test_paths_and_tuning_share_one_key(models, tmp_path):
    others = [
        {"control": tmp_path / "control.yaml", "trunc_log": tmp_path / "log"},
        {"trunc": 0.1, "uncut_every": 9, "memory": 4096, "stable_topk": 1},
        {"tree": "star", "nodes": 12, "scores": "drafter"},
    ]
    key = key_of(models, BASE)
    for other in others:
        assert key_of(models, BASE | other) == key


def test_trees_truncation_and_the_depth_each_have_their_own(models):
    keys = [key_of(models, each) for each in (BASE, {"tree": "best-first"}, {"trunc": 0.3}, {})]
    keys.append(key_of(models, BASE, depth=3))
    assert len({repr(key) for key in keys}) == len(keys)
