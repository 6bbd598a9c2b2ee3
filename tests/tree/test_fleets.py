"""KV connectors, sampler plug-ins and weight updates keep the tokens."""

import numpy as np
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from graft.experimental.tree.adapters.successors import start
from tests.engines import (
    assert_same_logprobs,
    engine,
    greedy,
    random_prompts,
    runner_of,
    with_settings,
)
from tests.probe import trees_of
from tests.tree.test_path import PARAMS, PROMPTS

pytestmark = pytest.mark.emulated

AUTO = {"tree": "auto", "nodes": 7}


def tree_of(started):
    return started.llm.llm_engine.vllm_config.additional_config["graft"]["tree"]


class LayerByLayer(ExampleConnector):
    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return True


def through_files(folder, role, **connector):
    extra = {"shared_storage_path": str(folder)}
    connector = {"kv_connector": "ExampleConnector"} | connector
    config = KVTransferConfig(**connector, kv_role=role, kv_connector_extra_config=extra)
    return {"kv_transfer_config": config, "block_size": 16}


def test_a_decoder_grows_trees_on_the_kv_that_a_prefiller_sent(models, tmp_path):
    prompts, params = random_prompts(20, 40), PARAMS[:2]
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, params)
    pair = (models.dense, models.standalone, 3, AUTO)
    with engine(*pair, **through_files(tmp_path, "kv_producer")) as prefiller:
        prefiller.generate(prompts, greedy(1))
    with engine(*pair, **through_files(tmp_path, "kv_consumer")) as decoder:
        run = decoder.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert run.counts["external_prefix_cache_hits"] == 16 + 32 and run.counts["side_branches"] > 0


def test_a_connector_that_saves_layer_by_layer_gets_one_path(models, tmp_path):
    own = {"kv_connector": "LayerByLayer", "kv_connector_module_path": __name__}
    arguments = EngineArgs(models.dense, **through_files(tmp_path, "kv_both", **own))
    with with_settings(tree="auto"):
        assert arguments.create_engine_config().additional_config["graft"]["tree"] == "path"
    with with_settings(tree="best-first"), pytest.raises(ValueError, match="layer by layer"):
        arguments.create_engine_config()


class NoToken3AfterAnOddOne(LogitsProcessor):
    def apply(self, logits, rows):
        logits[rows.input_ids % 2 == 1, 3] = -np.inf
        logits[:, 3] += 2
        return logits


def test_a_logits_processor_sees_one_path(models):
    own = {"logits_processors": [NoToken3AfterAnOddOne]}
    with engine(models.dense, **own) as plain:
        expected = plain.generate(PROMPTS, PARAMS)
    with engine(models.dense, models.dflash, 3, AUTO, **own) as path:
        run = path.generate(PROMPTS, PARAMS)
        assert tree_of(path) == "path"
    assert_same_logprobs(run, expected)
    assert run.counts["accepted_tokens"] > 0


def test_one_path_returns_the_same_routed_experts(models):
    params = SamplingParams(seed=1, max_tokens=16, ignore_eos=True)
    with engine(models.moe, enable_return_routed_experts=True) as plain:
        expected = plain.generate(PROMPTS[:1], params)
    with engine(models.moe, models.dflash, 3, AUTO, enable_return_routed_experts=True) as path:
        run = path.generate(PROMPTS[:1], params)
    assert run.tokens == expected.tokens and run.counts["accepted_tokens"] > 0
    assert expected.outputs[0].routed_experts.any()
    np.testing.assert_array_equal(run.outputs[0].routed_experts, expected.outputs[0].routed_experts)


def test_new_weights_drop_what_was_learned_of_the_old(models, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(start, "TOKENS", 8)
    prompts, params = PROMPTS[:1], greedy(8, logprobs=1)
    with engine(models.dense, settings=AUTO | {"memory": 256, "successors": "auto"}) as tree:
        builder = trees_of(runner_of(tree)).step.builder
        learned = (builder.memory.table, builder.calibration.precisions)
        learned += (builder.successors.shared, builder.successors.own)
        before = tree.generate(prompts, params)
        tree.generate(prompts, params)  # whose steps bring the first answer to the memory
        assert all(each.any() for each in learned)
        tree.llm.sleep(level=0)
        tree.llm.collective_rpc("reload_weights")
        tree.llm.wake_up()
        assert not any(each.any() for each in learned)
        assert_same_logprobs(tree.generate(prompts, params), before)


def test_experts_move_between_two_ranks_while_trees_run(models, forked_ranks):
    with engine(models.moe) as plain:
        expected = plain.generate(PROMPTS[:2], PARAMS[:2])
    moving = {"window_size": 2, "step_interval": 3, "use_async": False, "num_redundant_experts": 2}
    moving["communicator"] = "torch_gloo"
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with engine(
        models.moe, models.dflash, 3, AUTO, **ranks, enable_eplb=True, eplb_config=moving
    ) as tree:
        before = tree.llm.collective_rpc("expert_places")
        run = tree.generate(PROMPTS[:2], PARAMS[:2])
        assert tree.llm.collective_rpc("expert_places") != before
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0
