"""No grammar makes a step's masks and hints take more than a little time and memory."""

import resource

import psutil
import pytest
from vllm import EngineArgs

from tests import forks
from tests.engines import with_settings
from tests.tree.traffic import ENDLESS

pytestmark = pytest.mark.emulated

SPARE_BYTES, CPU_SECONDS = 256 << 20, 4


def mask_under_a_cap(model, tokenizer):
    from tests.tree.grammar.test_traversal import Grammars

    with with_settings(tree="best-first", nodes=7):
        config = EngineArgs(model, tokenizer=tokenizer).create_engine_config()
    engine = Grammars(config, "xgrammar")
    engine.masker.gives_hints, engine.masker.allowance.most = True, float("inf")
    requests = [engine.request(grammar) for grammar in ENDLESS]

    process = psutil.Process()
    memory, seconds = process.memory_info().vms, int(sum(process.cpu_times()[:2]))
    resource.setrlimit(resource.RLIMIT_AS, (memory + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds + CPU_SECONDS,) * 2)
    engine.masker.workload.threads = 1  # a thread's stack and heap would count
    for _ in range(20):
        masks = engine.masks(requests, [([0, 0, 1, 2], [-1, 1, 1, 1])] * len(requests))
        assert (masks.hints[:, :16] > 0).all()
        for request in requests:
            engine.advance(request, engine.allowed(request)[0])


def test_grammars_that_force_text_without_end_are_masked_and_hinted_under_a_cap(models):
    arguments = (models.dense, models.json_tokenizer)
    process = forks.CONTEXT.Process(target=mask_under_a_cap, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
