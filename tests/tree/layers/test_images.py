"""Gemma's images, whose tokens see each other, in prefills that share their steps with trees."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from vllm import EngineArgs, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from graft.experimental.tree.adapters.layers.attention.rest import metadata_after
from graft.experimental.tree.adapters.media import MediaRows
from graft.experimental.tree.batch import Layout
from tests.engines import assert_same_logprobs, engine, engine_with, greedy, thorough, with_settings
from tests.image_models import IMAGES_ONLY, image_prompts
from tests.replays import replayed_graphs

pytestmark = pytest.mark.emulated

STAR = {"tree": "star", "width": 9}
SEEDED = SamplingParams(seed=1, max_tokens=4, logprobs=2, ignore_eos=True)
PARAMS = [greedy(18, logprobs=2), SEEDED, greedy(5, logprobs=2)]


@pytest.mark.parametrize(
    ("target", "drafter", "settings"),
    [
        ("gemma3", "for_gemmas", STAR),
        ("gemma4", "gemma4_dspark", STAR),
        thorough("gemma4", "gemma4_assistant", {"tree": "best-first", "nodes": 15}),
        thorough("gemma4_unified", "for_gemmas", STAR),
    ],
)
def test_output_is_that_without_speculation(models, target, drafter, settings):
    # The last prompt waits for the second to end, and is then prefilled beside the first's tree.
    options = IMAGES_ONLY | {"max_num_seqs": 2}
    target = getattr(models, target)
    prompts = image_prompts(target)
    with engine(target, **options) as plain:
        expected = plain.generate(prompts, PARAMS)
    with engine_with(models, drafter, settings, 2, target, **options) as tree:
        run = tree.generate(prompts, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] >= 3 and run.counts["mixed_steps"] > 0


@pytest.mark.parametrize("target", ["gemma4", thorough("gemma3")])
def test_only_a_step_with_an_images_rows_goes_without_a_whole_graph(models, target):
    target, options = getattr(models, target), IMAGES_ONLY | {"max_num_seqs": 2}
    text, *images = image_prompts(target)
    # The text is prefilled beside the tree of a request that has an image, and then an image is.
    prompts, params = [images[0], text, text, images[1]], [greedy(48, logprobs=2), *[SEEDED] * 3]
    with engine(target, **options) as plain:
        expected = plain.generate(prompts, params)
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine_with(models, "for_gemmas", STAR, 2, target, **options) as tree,
    ):
        run = tree.generate(prompts, params)
    assert_same_logprobs(run, expected)
    assert (run.counts["mixed_steps"], run.counts["mixed_replays"]) == (2, 1)


def test_a_request_that_is_set_back_to_its_image_loses_the_graph_again():
    def step(computed, new=(), finished=()):
        old = SimpleNamespace(req_ids=[*computed], num_computed_tokens=[*computed.values()])
        requests = {"scheduled_new_reqs": new, "scheduled_cached_reqs": old}
        return SimpleNamespace(finished_req_ids=finished, preempted_req_ids=None, **requests)

    media, image = MediaRows(), SimpleNamespace(mm_position=PlaceholderRange(offset=4, length=6))
    new = SimpleNamespace(req_id="a", num_computed_tokens=0, mm_features=[image])
    steps = [step({}, [new]), *map(step, [{"a": 9}, {"b": 3}, {"a": 10}, {"a": 8}])]
    assert [*map(media.are_in, steps)] == [True, True, False, False, True]
    assert not media.are_in(step({}, finished=["a"])) and not media.ends


def test_flash_attention_gets_the_images_of_the_rows_after_the_trees():
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

    def metadata(starts, lengths, images):
        starts, lengths = torch.tensor(starts), torch.tensor(lengths)
        rows = int(starts[-1])
        ranges = np.zeros((rows, 2), np.int32)
        fill_mm_prefix_query_ranges(ranges, dict(enumerate(images)), starts, lengths)
        fields = dict.fromkeys(each.name for each in dataclasses.fields(FlashAttentionMetadata))
        fields |= {"num_actual_tokens": rows, "query_start_loc": starts, "seq_lens": lengths}
        fields |= {"block_table": lengths[:, None], "slot_mapping": torch.arange(rows)}
        return FlashAttentionMetadata(
            **fields | {"mm_prefix_query_range_tensor": torch.from_numpy(ranges)}
        )

    batch = metadata([0, 4, 11], [30, 9], [[(1, 5)], [(3, 6)]])
    rest, alone = metadata_after(Layout(2, 1, 4, 4), batch), metadata([0, 7], [9], [[(3, 6)]])
    assert torch.equal(rest.mm_prefix_query_range_tensor, alone.mm_prefix_query_range_tensor)


def test_another_familys_image_attention_is_refused_with_the_remedy(tmp_path):
    config = transformers.PaliGemmaConfig(architectures=["PaliGemmaForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    with with_settings(tree="best-first"), pytest.raises(ValueError, match="--language-model-only"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
