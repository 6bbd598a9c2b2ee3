"""Trees on sparse MLA: each node selects the ids that it would select without speculation."""

import pytest
import torch
from vllm import SamplingParams
from vllm.forward_context import set_forward_context
from vllm.sampling_params import StructuredOutputsParams

from graft import hooks
from graft.engine.state import RunnerState
from graft.experimental.tree.layers.sparse import select_on_paths
from graft.experimental.tree.sizing.budget import Budget
from graft.experiments import StepHooks
from graft.topk import stable_topk
from tests.engines import (
    assert_same_logprobs,
    engine,
    engine_with,
    greedy,
    random_prompts,
    thorough,
)
from tests.latent_models import SELECTED
from tests.probe import trees_of
from tests.tree.random_trees import path_to, random_batch
from tests.tree.unchanged import run_unchanged

# Shorter than the selection, reaching its size inside a tree, and longer.
PROMPTS = random_prompts(3, SELECTED - 3, SELECTED + 12)
SAMPLED = SamplingParams(seed=1, max_tokens=8, logprobs=2, ignore_eos=True)
PARAMS = [SAMPLED, greedy(8, logprobs=2), greedy(8, logprobs=2)]
ALL_THREE = {"tree": "best-first", "trunc": 0.15, "stable_topk": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nodes", [1, 7, 40])
def test_a_node_selects_among_the_context_and_its_ancestors_with_the_same_ties(
    device, nodes, dtype
):
    torch.manual_seed(nodes)
    k, plain_end = 16, 30  # one more row follows, of a request with no tree
    batch = random_batch(device, nodes, nodes, [13, 0, 50])
    ends = [batch.contexts[i] + n + 1 for i, _, tree in batch.requests() for n in range(len(tree))]
    ends = torch.tensor([*ends, plain_end], dtype=torch.int32, device=device)
    scores = torch.randint(4, (len(ends), 96), device=device).to(dtype)

    def best(row, seen):
        order = scores[row, seen].argsort(descending=True, stable=True)[:k].tolist()
        return sorted(seen[index] for index in order) + [-1] * (k - len(order))

    expected = []
    for request, start, parents in batch.requests():
        context, tokens = batch.contexts[request], batch.trees.tokens[batch.idx_mapping[request]]
        for node in range(len(parents)):
            seen = [*range(context), *(context + each for each in path_to(parents, node))]
            expected.append(best(start + node, seen if node == 0 or tokens[node] >= 0 else []))
    expected.append(best(-1, list(range(plain_end))))

    def top_k(scores, ends, rows_each, ids, *unused):
        stable_topk(scores.float(), None, ends[:, 0], ids)

    ids = ends.new_empty(len(ends), k)
    select_on_paths(top_k, scores, ends[:, None], ids, 96, batch.query_start_loc, batch.trees)
    assert ids.tolist() == expected


def selections(started, params):
    """The run, and the last layer's selection for each token that stayed, by (prompt, position)."""
    runner = started.llm.llm_engine.model_executor.driver_worker.model_runner
    trees, found = (owner := trees_of(runner)) and owner.step.trees, {}

    class Watcher(StepHooks):
        def after_sample(self, batch, num_sampled, *unused):
            for request, slot in enumerate(batch.idx_mapping.tolist()):
                start, end = batch.query_start_loc[request : request + 2].tolist()
                context = int(batch.seq_lens[request]) - (end - start)
                prompt = int(runner.req_states.prompt_len.np[slot])
                if context < prompt:
                    continue
                path = (
                    trees.paths[slot, : num_sampled[request]].tolist() if end - start > 1 else [0]
                )
                place = {context + node: context + depth for depth, node in enumerate(path)}
                for depth, node in enumerate(path):
                    ids = runner.model.model.topk_indices_buffer[start + node].tolist()
                    found[prompt, context + depth] = [place[i] if i >= context else i for i in ids]

    RunnerState.of(runner).steps.append(Watcher())
    return started.generate(PROMPTS, params), found


@pytest.mark.emulated
class TestEngine:
    @pytest.mark.parametrize(
        ("target", "drafter", "settings"),
        [
            (
                "sparse_with_mtp",
                "standalone",
                {"tree": "best-first", "nodes": 15, "stable_topk": 1},
            ),
            ("reusing_with_mtp", "reusing_with_mtp", {"tree": "star", "width": 4}),
            thorough("sparse_with_mtp", "sparse_with_mtp", {"tree": "best-first", "nodes": 15}),
            thorough("deep_sparse", "dflash", {"tree": "best-first", "nodes": 15}),
        ],
    )
    def test_the_tokens_and_the_selected_ids_are_those_without_speculation(
        self, models, target, drafter, settings
    ):
        target, stable = getattr(models, target), {"stable_topk": settings.get("stable_topk", 0)}
        with engine(target, settings=stable) as plain:
            reference, expected = selections(plain, PARAMS)
        with engine_with(models, drafter, settings, 3, target) as tree:
            run, found = selections(tree, PARAMS)
        assert_same_logprobs(run, reference)
        assert run.counts["side_branches"] >= 2
        assert len(expected) >= 3 * 7 and expected.items() <= found.items()

    @pytest.mark.parametrize("ranks", [1, thorough(2)])
    def test_with_truncation_the_stable_top_k_unequal_trees_and_a_grammar(
        self, models, forked_ranks, monkeypatch, ranks
    ):
        monkeypatch.setattr(Budget, "choose", lambda *unused: 7)
        grammar = StructuredOutputsParams(regex="([a-d][c-g]){9}")
        run = run_unchanged(
            models.sparse_with_mtp,
            models.standalone,
            ALL_THREE,
            prompts=PROMPTS[:2] if ranks > 1 else random_prompts(3, 20),
            params=[greedy(16, logprobs=2, structured_outputs=grammar), greedy(16, logprobs=2)],
            tensor_parallel_size=ranks,
            enable_expert_parallel=ranks > 1,
        )
        assert run.counts["ragged_steps"] > 0
        assert any(map(any, run.counts["dead_rows"]))

    def test_only_the_engine_with_trees_keeps_its_indexer_from_scoring_in_parts(
        self, models, monkeypatch
    ):
        budget, answers = "VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB", []
        monkeypatch.setenv(budget, "64")
        for settings in ({"tree": "best-first"}, {}):
            with engine(models.sparse_with_mtp, settings=settings) as started:
                worker = started.llm.llm_engine.model_executor.driver_worker
                with set_forward_context(None, worker.vllm_config):
                    answers.append(hooks.may_chunk_scores())
        assert answers == [False, True]
