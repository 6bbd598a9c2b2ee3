"""The wiring beside FlashInfer, whose kernels need a GPU. The emulator's backend stands in."""

from unittest import mock

import pytest
from vllm import SamplingParams

from graft.experimental.tree.adapters.layers.attention import formats
from graft.experimental.tree.adapters.layers.flashinfer.kind import TreesBesideFlashInfer
from tests.engines import assert_same_logprobs, engine, engine_with, greedy, random_prompts

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("drafter", [None, "dflash", "eagle3", "standalone"])
def test_it_gets_only_the_requests_with_no_tree(models, drafter):
    prompts, settings = random_prompts(3, 21, 150), {"tree": "best-first", "max_nodes": 15}
    seeded = SamplingParams(seed=1, max_tokens=16, logprobs=2, ignore_eos=True)
    params = [greedy(16, logprobs=2), seeded, seeded]
    with engine(models.dense) as plain:
        expected = plain.generate(prompts, params)
    commit = TreesBesideFlashInfer.commit
    with (
        mock.patch.object(formats, "FLASHINFER", "TRITON_ATTN"),
        mock.patch.object(formats, "backends_asked_for", return_value={"TRITON_ATTN"}),
        mock.patch.object(
            TreesBesideFlashInfer, "commit", autospec=True, side_effect=commit
        ) as ran,
        engine_with(models, drafter, settings, max_num_batched_tokens=64) as tree,
    ):
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert ran.called and run.counts["mixed_steps"] > 0
    assert run.counts["side_branches"] > 0 or drafter != "standalone"
