"""--stable-topk in the patched vLLM: what is rerouted, switched off and refused."""

import contextlib
import os
import typing

import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.config.kernel import SparseIndexerTopkBackend
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.attention.dsa import fused_mqa_topk
from vllm.model_executor.layers import indexer_topk
from vllm.model_executor.models import ModelRegistry

from graft import hooks
from graft.errors import GraftError
from graft.topk.feature import COVERED
from scripts.lib.shapes import SPARSE_MLA, write_config
from tests.engines import engine, greedy, random_prompts, with_settings
from tests.topk.test_stable_topk import reference

pytestmark = pytest.mark.emulated


class Indexer(torch.nn.Module):
    """This stands for a sparse model in a runner."""


def configure(model, **arguments):
    arguments = EngineArgs(model, skip_tokenizer_init=True, dtype="float32", **arguments)
    return arguments.create_engine_config()


def load(config):
    """Shows graft a sparse model, as the engine of that configuration would."""
    config.compilation_config.static_forward_context["layer"] = model = Indexer()
    with set_current_vllm_config(config):
        hooks.check_loaded(config, model)
    return config


@pytest.fixture
def running():
    """Enters a forward pass of a configuration's engine."""
    with contextlib.ExitStack() as stack:
        yield lambda config: stack.enter_context(set_forward_context(None, config))


@pytest.mark.parametrize("backend", typing.get_args(SparseIndexerTopkBackend))
def test_prefill_and_decode_are_rerouted_for_every_backend(tmp_path, device, running, backend):
    with with_settings(stable_topk=1):
        config = configure(write_config(tmp_path, SPARSE_MLA), sparse_indexer_topk_backend=backend)
    running(load(config))
    selector = indexer_topk.SparseIndexerTopk(backend)
    torch.manual_seed(0)
    scores, out = torch.randn(4, 90).round(), torch.zeros(4, 20, dtype=torch.int32)[:, :16]
    starts, ends = torch.tensor([[0, 3, 40, 9], [90, 70, 45, 9]], dtype=torch.int32)

    selector.forward_prefill(scores, starts, ends, out, 16)
    assert out.tolist() == reference(scores, starts, ends, 16)
    selector.forward_prefill(scores, None, ends, out, 16)
    assert out.tolist() == reference(scores, [0] * 4, ends, 16)
    selector(scores, ends.view(2, 2), 2, out, 16, 90)
    assert out.tolist() == reference(scores, [0] * 4, ends, 16)
    # With speculation, one length may stand for a request's rows. A padded request has length 0.
    selector(scores, torch.tensor([[60], [0]], dtype=torch.int32), 2, out, 16, 90)
    assert out.tolist() == reference(scores, [0] * 4, [59, 60, 0, 0], 16)

    selector._prefill_deep_select = True  # as on Blackwell
    assert not selector.prefill_takes_bf16_logits(scores.bfloat16(), 16, 1)


@pytest.mark.parametrize(
    ("changes", "arguments", "reason"),
    [
        ({"index_topk": 8192}, {}, "more than 4096 selected keys"),
        ({"index_topk": 4096, "index_kpool": 4}, {}, "more than 4096 selected keys"),
        ({"architectures": ["DeepseekV3ForCausalLM"]}, {}, "sparse attention of DeepseekV3For"),
        ({}, {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "context parallelism"),
    ],
)
def test_paths_around_the_seam_are_refused_before_weights_load(
    tmp_path, changes, arguments, reason
):
    with with_settings(stable_topk=1), pytest.raises(ValueError, match=reason):
        configure(write_config(tmp_path, SPARSE_MLA | changes), **arguments)


def test_an_indexer_that_the_config_does_not_announce_is_refused(models):
    with with_settings(stable_topk=1), pytest.raises(GraftError, match="--no-stable-topk"):
        load(configure(models.dense))


def test_a_second_engine_in_the_process_inherits_nothing(tmp_path, monkeypatch, running):
    monkeypatch.setattr(fused_mqa_topk, "fused_mqa_topk_available", lambda: True)
    monkeypatch.setenv("VLLM_USE_FUSED_MQA_TOPK", "1")
    model, variables = write_config(tmp_path, SPARSE_MLA), dict(os.environ)
    shape = {"query_shape": (32, 128), "topk": 2048, "fp4_cache": False, "full_context": True}
    with with_settings(stable_topk=1):
        stable = load(configure(model))
        assert dict(os.environ) == variables | {"GRAFT_STABLE_TOPK": "1"}
    stock = load(configure(model))
    for config in (stable, stock, stable):
        running(config)
        assert hooks.topk_is_replaced(indexer_topk.get_indexer_topk("auto")) == (config is stable)
        assert fused_mqa_topk.use_fused_mqa_topk(**shape) == (config is stock)


def test_a_dense_model_is_served_as_before_also_with_trees(models):
    prompts = random_prompts(5)
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, greedy(6))
    with engine(models.dense, models.dflash, settings={"stable_topk": 1, "tree": "star"}) as both:
        assert both.generate(prompts, greedy(6)).tokens == expected.tokens


def test_the_covered_models_exist():
    assert set(COVERED) <= set(ModelRegistry.get_supported_archs())
