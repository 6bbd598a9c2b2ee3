"""Mixed traffic at concurrency 64, with aborts and control changes, for --soak seconds."""

import itertools
import random
import time

import pytest
from vllm import SamplingParams

from tests.engines import engine_with
from tests.tree.traffic import constrained, random_request

pytestmark = pytest.mark.gpu

CONCURRENCY = 64
SIZES = ["nodes: auto", "nodes: 63", "nodes: 0", "max_nodes: 7", "nodes: 15", "nodes: 1"]
SETUPS = {  # the target, the drafter, more settings, and the cuts that the control file makes
    "dense": ("dense", "standalone", {"memory": 4096}, [""]),
    "moe": ("moe", "dflash", {"trunc": 0.01}, ["tau: 0.02", "off", "live: 5", ""]),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_no_error_no_leaked_block_and_flat_memory(models, tmp_path, pytestconfig, setup):
    target, drafter, settings, cuts = SETUPS[setup]
    settings = settings | {"tree": "best-first", "control": tmp_path / "control"}
    cramped = {"max_num_seqs": CONCURRENCY, "block_size": 16, "num_gpu_blocks_override": 400}
    generator, ids, seconds = (
        random.Random(0),
        map(str, itertools.count()),
        pytestconfig.option.soak,
    )
    live, memory, sizes, finished, aborted, ragged = set(), [], set(), 0, 0, 0

    with engine_with(
        models, drafter, settings, 4, getattr(models, target), **cramped, **constrained(models)
    ) as tree:
        core, start = tree.llm.llm_engine, time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds or live:
            while len(live) < CONCURRENCY and elapsed < seconds:
                request = random_request(generator, [1, 2, 3, 4] * 8)
                options = request.options | {"max_tokens": generator.randint(4, 120)}
                live.add(name := next(ids))
                params = SamplingParams(**options).clone()
                core.add_request(name, {"prompt_token_ids": request.prompt}, params)
            if generator.random() < 0.2:
                live.remove(name := generator.choice(sorted(live)))
                core.abort_request([name])
                aborted += 1
            for result in core.step() if live else []:
                if result.finished:
                    assert {each.finish_reason for each in result.outputs} <= {"stop", "length"}
                    live.remove(result.request_id)
                    finished += 1
            if elapsed > len(memory):  # each second
                settings["control"].write_text(
                    f"{SIZES[len(memory) % 6]}\n{generator.choice(cuts)}"
                )
                [counts] = tree.llm.collective_rpc("take_counts")
                sizes, ragged = {*sizes, *counts["sizes"]}, ragged + counts["ragged_steps"]
                if len(memory) == 1:  # the budget has had its turn, and may never choose a tree
                    tree.llm.collective_rpc("choose_nodes", args=(3,))
                memory.append(tree.llm.collective_rpc("memory_mib")[0])
        tree.generate(["abc"], SamplingParams(max_tokens=2))  # after which every abort is through
        is_every_block_free, counts = core.reset_prefix_cache(), tree.counters()

    third = len(memory) // 3
    middle, last = ([*map(max, *part)] for part in (memory[third : 2 * third], memory[2 * third :]))
    print(
        f"FIGURE {setup}: {finished} finished, {aborted} aborted, {counts['preemptions']} preempted"
    )
    print(f"FIGURE {setup}: MiB allocated, reserved and resident: {middle}, then {last}")
    assert is_every_block_free
    assert {1, 15, 63} <= sizes and counts["accepted_tokens"] > 0 and min(aborted, ragged) > 0
    assert all(end <= 1.02 * before + 2 for before, end in zip(middle, last, strict=True))
