"""Identical requests to a sparse-attention model with random weights."""

import pytest

from scripts.lib.shapes import SPARSE_MLA, write_config
from tests.engines import engine, greedy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("stable", "eager"),
    [(True, True), (True, False), (False, False)],
    ids=["eager", "graphs", "feature-off"],
)
def test_twenty_runs_are_bit_identical_with_the_feature_and_only_with_it(
    tmp_path, monkeypatch, stable, eager
):
    monkeypatch.setenv("VLLM_DEEP_GEMM_WARMUP", "skip")
    with engine(
        write_config(tmp_path, SPARSE_MLA),
        settings={"stable_topk": stable},
        enforce_eager=eager,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=33000,
        max_num_seqs=2,
        max_num_batched_tokens=4096,
        kv_cache_memory_bytes=1 << 30,
    ) as sparse:
        sparse.llm.collective_rpc("spread_weights")
        for context in (6000, 32000):
            prompt = {"prompt_token_ids": [i * 7919 % 32000 for i in range(context)]}
            runs = [sparse.generate([prompt], greedy(32, logprobs=5)) for _ in range(20)]
            answers = {repr((run.tokens, run.outputs[0].logprobs)) for run in runs}
            print(f"FIGURE stable={stable} eager={eager} context={context}: {len(answers)} answers")
            assert "nan" not in next(iter(answers))
            assert (len(answers) == 1) == stable
            assert (runs[-1].counts["graph_replays"] == 0) == eager
