"""A prefill and a decode engine, each in its own process, exchange KV through the real NIXL."""

import pytest
from vllm.config import KVTransferConfig

from graft import emulator
from tests.engines import (
    NEAR_TIE,
    assert_same_logprobs,
    engine,
    engine_with,
    first_difference_gaps,
    greedy,
    random_prompts,
    thorough,
)
from tests.servers import free_port
from tests.tree.test_fleets import AUTO, tree_of
from tests.tree.test_gpu import DECODE_GRAPHS
from tests.tree.test_path import PARAMS

PROMPTS = random_prompts(20, 70) if emulator.requested() else random_prompts(20, 70, 9)
BUFFERS, TRANSPORTS = ("cpu", "tcp,self") if emulator.requested() else ("cuda", "tcp,self,cuda")


@pytest.fixture
def nixl(monkeypatch):
    """It gives an engine's arguments, and a port of its own on the loopback interface."""
    variables = {"UCX_NET_DEVICES": "lo", "UCX_TLS": TRANSPORTS, "VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    for name, value in (variables | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)

    def arguments(role):
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free_port()))
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", str(int(role == "kv_producer")))
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        transfer = KVTransferConfig("NixlConnector", kv_role=role, kv_buffer_device=BUFFERS)
        return {"kv_transfer_config": transfer} | ({} if emulator.requested() else DECODE_GRAPHS)

    return arguments


@pytest.mark.parametrize(
    ("target", "drafter", "tree"),
    [("dense", "dflash", "best-first"), thorough("qwen3_5_with_mtp", "qwen3_5_with_mtp", "path")],
)
def test_the_decoder_drafts_on_the_prefillers_kv(models, nixl, target, drafter, tree):
    target, params = getattr(models, target), [each.clone() for each in PARAMS[:2]]
    if not emulator.requested():
        params = [greedy(24, logprobs=10) for _ in PROMPTS]
        params[-1].allowed_token_ids = [7]  # since a random head's greedy drafts are never right
    with engine(target) as plain:
        expected = plain.generate(PROMPTS, params)
    setup = (models, drafter, AUTO, 3, target)
    with engine_with(*setup, **nixl("kv_producer")) as prefiller:
        first = greedy(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
        for each, result in zip(params, prefiller.llm.generate(PROMPTS, first), strict=True):
            each.extra_args = {"kv_transfer_params": result.kv_transfer_params}
        with engine_with(*setup, **nixl("kv_consumer")) as decoder:
            run = decoder.generate(PROMPTS, params)
            assert tree_of(decoder) == tree
    if emulator.requested():
        assert_same_logprobs(run, expected)
    else:
        assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, expected))
    assert run.counts["external_prefix_cache_hits"] >= 88 and run.counts["accepted_tokens"] > 0
    assert (run.counts["side_branches"] > 0) == (tree == "best-first")
