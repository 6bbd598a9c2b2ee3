"""Trees on Kimi Linear, Kimi K3 and GLM-5.3-Flash, against no speculation. Exact, in float32."""

import itertools

import pytest
import transformers
from vllm import SamplingParams

from graft.engine.state import RunnerState
from graft.errors import GraftError
from graft.experimental.tree.sizing.budget import Budget
from graft.experiments import StepHooks
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    runner_of,
    thorough,
)
from tests.family_models import POOL
from tests.latent_models import SELECTED
from tests.probe import trees_of
from tests.replays import replayed_graphs
from tests.tree.unchanged import BEST_FIRST, assert_greedy_in_transformers, run_unchanged

pytestmark = pytest.mark.emulated

TEXT = {"language_model_only": True}
LONG = random_prompts(3, SELECTED + 61)
PARAMS = [
    SamplingParams(seed=1, max_tokens=20, logprobs=2, ignore_eos=True),
    greedy(20, logprobs=2),
]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("kimi_linear", "KimiLinearForCausalLM"),
        ("glm_flash_with_mtp", "Glm5NextForConditionalGeneration"),
    ],
)
def test_the_tokens_are_those_without_speculation_and_in_transformers(models, family, kind):
    target = getattr(models, family)
    run = run_unchanged(target, models.standalone, BEST_FIRST, both=TEXT)
    assert_greedy_in_transformers(target, run, kind=getattr(transformers, kind))


@pytest.mark.parametrize("family", ["kimi_k3", thorough("kimi_linear")])
def test_seeded_trees_run_beside_a_prefill(models, family):
    run = run_unchanged(
        *(getattr(models, family), models.standalone, {"tree": "best-first"}),
        prompts=LONG,
        params=PARAMS,
        max_num_batched_tokens=100,
    )
    assert run.counts["mixed_steps"] > 0


def test_a_tree_of_more_than_a_tile_is_refused(models):
    settings = {"tree": "best-first", "nodes": 64}
    with (
        pytest.raises(GraftError, match="at most 63 nodes"),
        engine(models.kimi_k3, None, None, settings),
    ):
        pass


class Selections(StepHooks):
    """Records the positions that each kept row of one request selects, by the row's own."""

    def __init__(self, started):
        runner = runner_of(started)
        self.trees, self.found, self.pools_off_the_chain = trees_of(runner), {}, 0
        (indexer,) = (each for each in runner.model.modules() if hasattr(each, "indexer_op"))
        indexer.register_forward_hook(self.keep)
        RunnerState.of(runner).steps.append(self)

    def keep(self, indexer, inputs, ids):
        self.context, self.ids = int(inputs[2][0]), ids[: len(inputs[2])].tolist()

    def after_sample(self, batch, num_sampled, *states):
        path = [0]
        if batch.num_draft_tokens:
            path = self.trees.step.trees.paths[batch.idx_mapping[0], : num_sampled[0]].tolist()
        depths = {self.context + node: self.context + depth for depth, node in enumerate(path)}
        for depth, node in enumerate([] if batch.has_prefill else path):
            ids = self.ids[node]
            assert all(each < self.context or each in depths for each in ids)
            self.found[self.context + depth] = [depths.get(each, each) for each in ids]
            self.pools_off_the_chain += node != depth and (self.context + depth + 1) % POOL == 0


def test_a_node_selects_the_ids_of_its_own_path_with_pools_that_end_in_the_tree(models):
    def selections(*setup):
        with engine(models.glm_flash_with_mtp, *setup, **TEXT) as started:
            recorded = Selections(started)
            started.generate(LONG[1:], greedy(48))
        return recorded

    plain, tree = selections(), selections(models.standalone, 4, BEST_FIRST)
    assert {position: tree.found[position] for position in plain.found} == plain.found
    assert tree.pools_off_the_chain >= 2
    assert all(sum(each >= 0 for each in ids) < SELECTED + POOL for ids in plain.found.values())


@pytest.fixture(scope="module")
def expected(models):
    with engine(models.glm_flash_with_mtp, **TEXT) as plain:
        return plain.generate(LONG, PARAMS)


@pytest.mark.parametrize("tree", ["auto", thorough("path")])
def test_glm_flash_runs_trees_truncation_and_the_stable_topk_with_its_own_head(
    models, expected, monkeypatch, tree
):
    sizes = itertools.cycle([7, 3, 7, 0, 7])
    monkeypatch.setattr(Budget, "choose", lambda *unused: next(sizes))
    settings = {"tree": tree, "max_nodes": 7, "trunc": 0.1, "stable_topk": 1}
    with engine_with(models, "glm_flash_with_mtp", settings, 3, **TEXT) as started:
        run = started.generate(LONG, PARAMS)
    assert_same_logprobs(run, expected)
    assert 0 < run.verified_per_step < run.drafts_per_step and run.counts["accepted_tokens"] > 0
    assert (run.counts["side_branches"] > 0) == (tree == "auto")


@pytest.mark.thorough
def test_glm_flash_replays_graphs_with_unequal_trees(models, expected, monkeypatch):
    monkeypatch.setattr(Budget, "choose", lambda *unused: 3)
    settings = {"tree": "best-first", "max_nodes": 15}
    with replayed_graphs(), engine_with(models, "glm_flash_with_mtp", settings, 3, **TEXT) as tree:
        run = tree.generate(LONG, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["ragged_replays"] > 0 and run.counts["side_branches"] > 0


@pytest.mark.thorough
def test_glm_flash_on_two_ranks(models, expected, forked_ranks):
    setup = (models.glm_flash_with_mtp, models.standalone, 4, BEST_FIRST)
    with engine(*setup, tensor_parallel_size=2, **TEXT) as ranks:
        run = ranks.generate(LONG, PARAMS)
    assert_same_logprobs(run, expected)
    assert run.counts["side_branches"] > 0
