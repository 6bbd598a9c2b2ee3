"""--stable-topk in the patched vLLM: what is rerouted, switched off and refused."""

import os
import types
import typing

import pytest
import torch
from vllm import EngineArgs
from vllm.config.kernel import SparseIndexerTopkBackend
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
    """The emulator cannot run a sparse model, so this stands for one in a runner."""


@pytest.fixture(autouse=True)
def fresh_selectors():
    yield
    indexer_topk.get_indexer_topk.cache_clear()


def configure(model, **arguments):
    arguments = EngineArgs(model, skip_tokenizer_init=True, dtype="float32", **arguments)
    return arguments.create_engine_config()


def attach(config, device):
    hooks.attach(types.SimpleNamespace(vllm_config=config, model=Indexer(), device=device))


@pytest.mark.parametrize("backend", typing.get_args(SparseIndexerTopkBackend))
def test_prefill_and_decode_are_rerouted_for_every_backend(tmp_path, device, backend):
    with with_settings(stable_topk=1):
        config = configure(write_config(tmp_path, SPARSE_MLA), sparse_indexer_topk_backend=backend)
        assert os.environ["VLLM_USE_FUSED_MQA_TOPK"] == "0"
        attach(config, device)
    selector = indexer_topk.get_indexer_topk(backend)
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


def test_an_indexer_that_the_config_does_not_announce_is_refused(models, device):
    with with_settings(stable_topk=1), pytest.raises(GraftError, match="--no-stable-topk"):
        attach(configure(models.dense), device)


def test_a_worker_that_would_use_the_fused_kernel_is_refused(tmp_path, device):
    with with_settings(stable_topk=1):
        config = configure(write_config(tmp_path, SPARSE_MLA))
    with pytest.raises(GraftError, match="VLLM_USE_FUSED_MQA_TOPK=0"):
        attach(config, device)


def test_switched_off_it_leaves_the_selector_alone(tmp_path, device):
    with with_settings(stable_topk=0):
        attach(configure(write_config(tmp_path, SPARSE_MLA)), device)
    assert not hooks.topk_is_replaced(indexer_topk.get_indexer_topk("auto"))


def test_a_dense_model_is_served_as_before_also_with_trees(models):
    prompts = random_prompts(5)
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, greedy(6))
    with engine(models.dense, models.dflash, settings={"stable_topk": 1, "tree": "star"}) as both:
        assert both.generate(prompts, greedy(6)).tokens == expected.tokens


def test_the_covered_models_exist():
    assert set(COVERED) <= set(ModelRegistry.get_supported_archs())
