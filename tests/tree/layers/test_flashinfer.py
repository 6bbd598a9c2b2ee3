"""The wiring beside FlashInfer, whose kernels need a GPU. The emulator's backend stands in."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from graft.experimental.tree.adapters.drafters.chain import StandaloneTreeSpeculator
from graft.experimental.tree.adapters.layers.attention import formats
from graft.experimental.tree.adapters.layers.flashinfer.kind import TreesBesideFlashInfer
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    runner_of,
    thorough,
)
from tests.probe import trees_of

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    "drafter", [None, "dflash", "eagle3", "standalone", thorough("qwen3_5_with_mtp")]
)
def test_it_gets_only_the_requests_with_no_tree(models, drafter):
    prompts, settings = random_prompts(3, 21, 150), {"tree": "best-first", "max_nodes": 15}
    seeded = SamplingParams(seed=1, max_tokens=16, logprobs=2, ignore_eos=True)
    params = [greedy(16, logprobs=2), seeded, seeded]
    with engine(getattr(models, drafter if drafter == "qwen3_5_with_mtp" else "dense")) as plain:
        expected = plain.generate(prompts, params)
    commit = TreesBesideFlashInfer.commit
    with (
        mock.patch.object(formats, "FLASHINFER", "TRITON_ATTN"),
        mock.patch.object(formats, "backends_asked_for", return_value={"TRITON_ATTN"}),
        mock.patch.object(
            TreesBesideFlashInfer, "commit", autospec=True, side_effect=commit
        ) as ran,
        engine_with(models, drafter, settings, max_num_batched_tokens=96) as tree,
    ):
        run = tree.generate(prompts, params)
        assert trees_of(runner_of(tree)).can_share_rows == (drafter != "standalone")
    assert_same_logprobs(run, expected)
    assert ran.called and run.counts["mixed_steps"] > 0
    assert run.counts["side_branches"] > 0 or drafter != "standalone"


def test_a_standalone_drafter_takes_metadata_that_has_no_longest_request():
    drafter = StandaloneTreeSpeculator.__new__(StandaloneTreeSpeculator)
    drafter.most_rows, built = 9, {"a": SimpleNamespace(), "b": SimpleNamespace(max_query_len=4)}
    with mock.patch.object(StandaloneARSpeculator, "_build_attn_metadata", return_value=built):
        assert [*map(vars, drafter._build_attn_metadata(step=0).values())] == [
            {},
            {"max_query_len": 9},
        ]
