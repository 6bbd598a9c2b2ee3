"""The budget prices the masks, on a simulated server whose CPU they hold up."""

import functools

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree.sizing.budget import Budget
from tests.engines import engine_with, greedy, random_prompts
from tests.tree.sizing.service import Service

USERS, TRAFFIC = 32, "chat"


def serve(service, share, mask_ms, seconds):
    service.with_grammars, service.mask_ms = share, mask_ms
    return service.run(seconds, USERS, TRAFFIC)[0]


@functools.cache
def pinned(share, mask_ms):
    """The throughput at 0 nodes, and at the best size."""
    services = [Service("H100", 1, nodes) for nodes in (0, 1, 3, 7, 15)]
    for service in services:
        serve(service, share, mask_ms, 3)
    speeds = [serve(service, share, mask_ms, 9) for service in services]
    return speeds[0], max(speeds)


@pytest.mark.parametrize("share", [0.25, 1])
@pytest.mark.parametrize("mask_ms", [0.01, 0.1, 0.5])
def test_slow_masks_never_make_it_slower_than_no_speculation(share, mask_ms):
    service, (plain, best) = Service("H100"), pinned(share, mask_ms)
    serve(service, 0, mask_ms, 3)
    serve(service, share, mask_ms, 6)  # as after boot, it takes some dozens of steps to learn
    assert serve(service, share, mask_ms, 9) > max(0.98 * plain, 0.95 * best)


@pytest.mark.parametrize("mask_ms", [0.01, 0.1])
def test_it_follows_at_once_when_grammars_come_and_go(mask_ms):
    service = Service("H100")
    for share in (0, 1, 0, 1):
        serve(service, share, mask_ms, 3)
    speeds = {0: [], 1: []}
    for share in (0, 1) * 8:
        speeds[share].append(serve(service, share, mask_ms, 1))
    for share, each in speeds.items():
        plain, best = pinned(share, mask_ms)
        assert sum(each) / len(each) > max(0.98 * plain, 0.95 * best)


@pytest.mark.emulated
def test_a_request_is_sized_by_its_own_regime_from_its_first_step_to_its_last(models, monkeypatch):
    """A grammar ends its request unforeseen, so one more step runs, for a request that is gone."""
    used, observe = [], Budget.observe
    monkeypatch.setattr(Budget, "choose", lambda budget, *unused: used.append(budget) or 3)
    monkeypatch.setattr(
        Budget, "observe", lambda budget, *timed: used.append(budget) or observe(budget, *timed)
    )
    bound = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[ab]{5}"))
    with engine_with(models, "dflash", {"tree": "best-first", "max_nodes": 3}) as tree:
        for _ in range(2):
            assert tree.generate(random_prompts(3), bound).outputs[0].finish_reason == "stop"
        (with_grammars,) = set(used)
        monkeypatch.setattr(Budget, "observe", observe)
        used.clear()
        tree.generate(random_prompts(3), greedy(4))
    assert used and with_grammars not in used
