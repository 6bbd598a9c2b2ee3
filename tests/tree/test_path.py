"""One path runs through vLLM's own layers, and gives the tokens without speculation."""

import itertools

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

from graft.engine.state import LayerState
from graft.experimental.tree.adapters import choice
from graft.experimental.tree.adapters.drafters.foreign import ForeignDrafter
from graft.experimental.tree.sizing.budget import Budget
from graft.launch.drafter import speculative_config
from tests.engines import (
    NGRAM,
    assert_same_logprobs,
    budget_of,
    engine,
    engine_with,
    greedy,
    load_pair,
    random_prompts,
    runner_of,
    thorough,
    with_settings,
)
from tests.probe import trees_of
from tests.replays import default_mode, replayed_graphs

pytestmark = pytest.mark.emulated

PATH = {"tree": "path"}
PROMPTS = random_prompts(3, 90, 21)
PARAMS = [
    greedy(20, logprobs=2, presence_penalty=0.3),
    SamplingParams(seed=1, max_tokens=20, logprobs=2, ignore_eos=True),
    SamplingParams(
        seed=2,
        max_tokens=20,
        logprobs=2,
        structured_outputs=StructuredOutputsParams(regex="[a-c]{30}"),
    ),
]


def served(started):
    return started.generate(PROMPTS, [each.clone() for each in PARAMS])


def unspeculated(target):
    with engine(target) as plain:
        return served(plain)


def configure(models, target, drafter, settings):
    target = getattr(models, target)
    chain = drafter and speculative_config(target, getattr(models, drafter), 4)
    with with_settings(**settings):
        return EngineArgs(target, speculative_config=chain).create_engine_config()


def has_only_stock_layers(started):
    layers = runner_of(started).compilation_config.static_forward_context.values()
    return not any(LayerState.of(each).attend or LayerState.of(each).recur for each in layers)


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("dense", "dflash"),
        ("qwen3_5_with_mtp", "qwen3_5_with_mtp"),
        ("latent_with_mtp", "latent_with_mtp"),
        thorough("dense", None),
        thorough("windowed", "standalone"),
        thorough("nemotron_h", None),
        thorough("lfm2", "standalone"),
        thorough("sparse_with_mtp", "sparse_with_mtp"),
    ],
)
def test_any_length_in_any_step_gives_the_same_tokens(models, monkeypatch, target, drafter):
    target, lengths = getattr(models, target), itertools.cycle([7, 1, 7, 0, 3, 0, 0])
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(lengths))
    with engine_with(models, drafter, PATH | {"max_nodes": 7}, 3, target) as path:
        run = served(path)
        assert has_only_stock_layers(path)
    assert_same_logprobs(run, unspeculated(target))
    assert run.counts["accepted_tokens"] > 0 == run.counts["side_branches"]
    assert run.counts["sizes"] >= {1, 3, 7}


@pytest.mark.parametrize(
    "speculation",
    [
        NGRAM,
        thorough({"method": "suffix", "num_speculative_tokens": 7}),
    ],
    ids=lambda each: each["method"],
)
def test_a_drafter_with_no_adapter_gives_its_own_chain(models, monkeypatch, speculation):
    lengths = itertools.cycle([3, 1, 3, 0])
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(lengths))
    with engine(models.dense, settings={"tree": "auto"}, speculative_config=speculation) as path:
        run = served(path)
        drafter = trees_of(runner_of(path)).drafter
    assert_same_logprobs(run, unspeculated(models.dense))
    assert isinstance(drafter, ForeignDrafter) and drafter.choices.tokens.max() > 0
    assert run.counts["accepted_tokens"] > 0


@pytest.mark.thorough
def test_so_does_a_standalone_drafter_with_recurrent_layers(models):
    with engine(models.moe, models.lfm2, 3, {"tree": "auto", "nodes": 3}) as path:
        run = served(path)
        assert isinstance(trees_of(runner_of(path)).drafter, ForeignDrafter)
    assert_same_logprobs(run, unspeculated(models.moe))
    assert run.counts["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("target", "drafter", "settings", "nodes"),
    [
        ("dense", "dflash", {}, 15),
        ("qwen3_5_with_mtp", "qwen3_5_with_mtp", {}, 4),
        ("qwen3_5_with_mtp", None, {}, 7),
        ("qwen3_5_with_mtp", None, {"max_nodes": 15}, 15),
        ("dense", "standalone", {"scores": "drafter"}, 4),
    ],
)
def test_the_length_suits_the_states_and_the_scores(models, target, drafter, settings, nodes):
    assert configure(models, target, drafter, PATH | settings).num_speculative_tokens == nodes


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("dense", {"width": 2}, "One path has no --width"),
        ("dense", {"scores": "drafter", "nodes": 5}, "at most the drafter's 4 tokens"),
    ],
)
def test_what_a_path_cannot_do_is_refused(models, target, settings, message):
    with pytest.raises(ValueError, match=message):
        configure(models, target, "standalone", PATH | settings)


def test_auto_is_best_first_only_for_an_architecture_that_was_checked(
    models, monkeypatch, tmp_path
):
    def chosen():
        config = configure(models, "dense", "dflash", {"tree": "auto"})
        return config.additional_config["graft"]["tree"], repr(config.compile_factors())

    tree, key = chosen()
    monkeypatch.setattr(choice, "ARCHITECTURES", tmp_path / "none.json")
    choice.ARCHITECTURES.write_text("[]")
    assert (tree, chosen()[0]) == ("best-first", "path") and chosen()[1] != key


@pytest.mark.parametrize(
    "target",
    ["nemotron_h", *map(thorough, ["lfm2", "qwen3_5_with_mtp", "kimi_linear", "latent_with_mtp"])],
)
def test_vllms_layers_let_each_length_be_captured(models, target):
    """Mamba's metadata builder insisted on the longest."""
    with engine_with(models, None, PATH | {"max_nodes": 3}, target=getattr(models, target)) as path:
        runner = runner_of(path)
        parts = (runner.model_state, runner.input_buffers, runner.block_tables, runner.attn_groups)
        for rows in (1, 2, 4):
            with torch.inference_mode():
                by_layer, _ = prepare_inputs_to_capture(
                    2, 2 * rows, *parts, runner.kv_cache_config, True, rows
                )
            assert {getattr(each, "num_prefills", 0) for each in by_layer.values()} == {0}


# None stands for the graphs that take prefills, which an unknown architecture does not get.
@pytest.mark.parametrize(("is_listed", "expected"), [(False, {1, 2, 8}), (True, {1, 2, 8, None})])
def test_each_length_replays_a_graph_of_its_own(models, monkeypatch, is_listed, expected):
    monkeypatch.setattr(choice, "_is_listed", lambda config: is_listed)
    lengths = itertools.cycle([7, 0, 0, 1])
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(lengths))
    with (
        replayed_graphs(CUDAGraphMode.FULL_AND_PIECEWISE) as replays,
        engine_with(models, "eagle3", PATH, 3, max_num_seqs=4) as path,
    ):
        run = served(path)
        assert budget_of(path).costs.profile.target.sizes[:3] == (1, 2, 4)  # timed at boot
    assert_same_logprobs(run, unspeculated(models.dense))
    for manager in ("TargetGraphs", "FirstPassGraphs"):
        rows = {graph.uniform_token_count for name, graph in replays if name == manager}
        assert rows == expected


@pytest.mark.parametrize(
    ("target", "is_listed", "mode"),
    [
        ("dense", True, "FULL"),
        ("dense", False, "FULL_AND_PIECEWISE"),
        thorough("nemotron_h", True, "FULL_AND_PIECEWISE"),
        thorough("latent_with_mtp", True, "FULL_AND_PIECEWISE"),
    ],
)
def test_prefills_get_whole_graphs_only_on_layers_that_are_known_to_take_them(
    models, monkeypatch, target, is_listed, mode
):
    if not is_listed:
        monkeypatch.setattr(choice, "_is_listed", lambda config: False)
    with (
        default_mode(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine(getattr(models, target), settings=PATH | {"nodes": 1}, max_num_seqs=2) as path,
    ):
        assert runner_of(path).cudagraph_manager.cudagraph_mode.name == mode


@pytest.mark.thorough
def test_a_draft_model_with_no_adapter_keeps_vllms_graphs(models, monkeypatch):
    """Its first pass shares the target's metadata, and has graphs that pad in another way."""
    monkeypatch.setattr("graft.experimental.tree.adapters.config._method_for", lambda spec: None)
    with (
        default_mode(CUDAGraphMode.FULL_AND_PIECEWISE),
        engine_with(models, "eagle3", {"tree": "auto"}, 3, max_num_seqs=2) as path,
    ):
        runner = runner_of(path)
        assert isinstance(trees_of(runner).drafter, ForeignDrafter)
        assert runner.cudagraph_manager.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE


def test_the_drafters_scores_give_its_chain_and_tuned_ones_accept_more(pairs):
    target, drafter, prompts, _ = load_pair(pairs, "dense")
    lengths = []
    for settings in (None, PATH | {"nodes": 15, "scores": "drafter"}, PATH | {"nodes": 15}):
        with engine(target, drafter, settings=settings) as started:
            lengths.append(started.generate(prompts[:4], greedy(48)).tokens_per_step)
    print(f"FIGURE stock, the drafter's scores, and tuned: {lengths}")
    assert lengths[1] == pytest.approx(lengths[0], rel=0.1) and lengths[2] > 1.1 * lengths[1]
