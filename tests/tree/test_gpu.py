"""Trees under CUDA graphs and async scheduling, in bfloat16.

With --gpu, an engine stops at any host sync in a step.
"""

import pytest
from vllm import SamplingParams

from tests.engines import NEAR_TIE, engine, first_difference_gaps, greedy, random_prompts

pytestmark = pytest.mark.gpu

# With 512 tokens a step, the long prompts are prefilled beside the short ones' trees.
PROMPTS = random_prompts(3, 30, 1, 400, 17, 350, 64)
SETUPS = {
    "best-first": ("dense", "dflash", {"tree": "best-first", "nodes": 255}, {}),
    "star": ("dense", "standalone", {"tree": "star"}, {}),
    "windows": ("windowed", "standalone", {"tree": "star", "nodes": 255}, {"depth": 2}),
    "triton": ("dense", "standalone", {"tree": "star"}, {"attention_backend": "TRITON_ATTN"}),
    "compiled": ("dense", "dflash", {"tree": "best-first"}, {"compilation_config": {}}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_output_differs_from_no_speculation_only_at_near_ties(models, setup):
    target, drafter, settings, arguments = SETUPS[setup]
    target, drafter = getattr(models, target), getattr(models, drafter)
    penalised = greedy(24, logprobs=10, presence_penalty=0.01)
    params = [greedy(24, logprobs=10)] * (len(PROMPTS) - 1) + [penalised]
    seeded = [SamplingParams(seed=seed, max_tokens=6, top_p=0.95) for seed in range(48)]
    short = random_prompts(*range(2, 50))

    with engine(target, enforce_eager=True) as plain:
        reference, seeded_reference = plain.generate(PROMPTS, params), plain.generate(short, seeded)
    with engine(
        target, drafter, settings=settings, max_num_batched_tokens=512, **arguments
    ) as tree:
        run, seeded_run = tree.generate(PROMPTS, params), tree.generate(short, seeded)

    gaps = first_difference_gaps(run, reference)
    same = sum(a == b for a, b in zip(seeded_run.tokens, seeded_reference.tokens, strict=True))
    print(f"FIGURE {setup}: gaps {gaps}, {same} of 48 seeded outputs equal")
    assert all(gap <= NEAR_TIE for gap in gaps)
    for name in ("side_branches", "mixed_steps", "graph_replays"):
        assert run.counts[name] > 0, name
    assert seeded_run.counts["compiled_after_boot"] == []
    assert same >= 32  # other noise would leave almost none equal
