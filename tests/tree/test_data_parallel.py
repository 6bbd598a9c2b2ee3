"""Two ranks of a MoE step together, so an idle one runs dummy batches beside the other's trees."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm import SamplingParams

from tests.engines import engine
from tests.servers import server

pytestmark = pytest.mark.emulated

REQUESTS = [{"seed": 1, "max_tokens": 14}, {"seed": 2, "max_tokens": 5}]


def test_two_ranks_answer_as_one_engine_without_speculation(models, tmp_path):
    with engine(models.moe) as plain:
        params = [SamplingParams(**each, ignore_eos=True) for each in REQUESTS]
        expected = [each.text for each in plain.generate(["abc"] * 2, params).outputs]

    flags = ["--drafter", models.dflash, "--tree", "best-first", "--nodes", "15"]
    flags += ["--data-parallel-size", "2", "--api-server-count", "1"]
    with server(tmp_path, models.moe, *flags) as ranks, ThreadPoolExecutor() as pool:
        answers = pool.map(lambda options: ranks.chat(**options), REQUESTS)
        assert [each["choices"][0]["message"]["content"] for each in answers] == expected
        for rank in "01":
            steps = ranks.metric("vllm:spec_decode_num_drafts_total", engine=rank)
            drafts = ranks.metric("vllm:spec_decode_num_draft_tokens_total", engine=rank)
            assert drafts == 15 * steps > 0
