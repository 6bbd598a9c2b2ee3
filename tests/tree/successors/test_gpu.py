"""A server writes its own table under CUDA graphs, and then drafts from it."""

import pytest

from tests.engines import NEAR_TIE, engine, first_difference_gaps, greedy, load_pair

pytestmark = pytest.mark.gpu

TREE = {"tree": "best-first", "nodes": 63}


def test_successors_take_fewer_steps_and_differ_only_at_near_ties(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    target, drafter, prompts, _ = load_pair(pairs, "dense")
    params, runs = greedy(32, logprobs=10), []
    with engine(target, enforce_eager=True) as plain:
        reference = plain.generate(prompts, params)
    # A blank is the default, which with no drafter is `auto`.
    for own_drafter, successors in ((None, "off"), (None, ""), (drafter, "auto")):
        with engine(target, own_drafter, settings=TREE | {"successors": successors}) as tree:
            runs.append(run := tree.generate(prompts, params))
        assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, reference))
        assert run.counts["graph_replays"] > 0 and run.counts["compiled_after_boot"] == []
    lookup, learned, beside = (run.tokens_per_step for run in runs)
    print(f"FIGURE lookup {lookup:.2f}, successors {learned:.2f}, beside DFlash {beside:.2f}")
    assert min(learned, beside) > lookup
    assert len([*tmp_path.glob("graft/successors/*.safetensors")]) == 1
