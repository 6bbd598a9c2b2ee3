"""Earlier masks keep a tree from the tokens that its grammar will forbid."""

import random

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from graft.experimental.tree.adapters.grammar.masker import TreeMasker
from graft.experimental.tree.builders.builder import GrammarClues
from graft.experimental.tree.builders.tuned import TunedBuilder
from graft.experimental.tree.candidates.memory import Memory
from graft.experimental.tree.candidates.sketches import (
    KEPT,
    WORDS,
    GrammarSketches,
    Sketches,
    sketch,
)
from tests.engines import engine_with, greedy, random_prompts
from tests.tree.builders.test_tuned_kernel import RUNS, Builder

NODES, TOKENS, BITS = 15, 6, 32 * WORDS.value


class Step:
    """Builds three trees, masks them at random, and builds them again."""

    def __init__(self, device, seed=0):
        self.builder = builder = Builder(device, NODES, 4, TOKENS - 2, seed=seed)
        builder.memory = Memory.allocate(4, 256, device)
        builder.memory.owners[builder.idx_mapping] = torch.tensor([7, 8, 9], device=device)
        self.grammar_sketches = GrammarSketches(
            Sketches.allocate(device), torch.tensor([5, 5, 6], device=device), builder.memory.owners
        )
        self.first = builder.build(NODES)
        self.unguessed = self.root_chances()
        draw = random.Random(seed)
        self.allowed = [set(draw.sample(range(TOKENS), 2)) for _ in range(3 * (NODES + 1))]

    def mask(self, rows=NODES + 1):
        """An allowed token stands for any with the same bit, so half of them are moved up."""
        builder, masks = self.builder, torch.zeros(len(self.allowed), 300, dtype=torch.int32)
        for row, tokens in enumerate(self.allowed):
            for token in tokens:
                masks[row, token % 2 * 2 * BITS // 32] |= 1 << token
        of_node = torch.arange(len(masks)).int().view(3, -1)
        inputs = (masks, of_node, torch.arange(3).int(), rows * torch.arange(4).int())
        state = (self.grammar_sketches, builder.scratch.hashes)
        sketch(
            *state,
            *(each.to(builder.device) for each in inputs),
            builder.idx_mapping,
            builder.trees,
        )
        builder.grammar_sketches = self.grammar_sketches

    def root_chances(self):
        evidence, idx_mapping = self.builder.evidence, self.builder.idx_mapping
        lanes = zip(
            evidence.tokens[idx_mapping, 0].tolist(), evidence.chances[idx_mapping, 0], strict=True
        )
        return [
            {token: float(p / chances[27]) for token, p in zip(tokens, chances, strict=True) if p}
            for tokens, chances in lanes
        ]

    def doubted(self):
        """For each request, the root's candidates whose odds against "any other" have fallen."""
        self.builder.build(NODES)
        ratios = [
            {token: after[token] / before[token] for token in before}
            for before, after in zip(self.unguessed, self.root_chances(), strict=True)
        ]
        assert all(abs(r - 1) < 1e-3 or 0.006 < r < 0.007 for e in ratios for r in e.values())
        return [{token for token, ratio in each.items() if ratio < 0.5} for each in ratios]

    def expected(self, request, rows):
        """By the last node that ends with the longest run which also ends the text."""
        text, paths = self.builder.texts[request], [*self.first[request]][:rows]
        matches = [
            (run, node)
            for node, path in enumerate(paths)
            for run in RUNS
            if [*[-1] * 8, *text, *path][-run:] == [*[-1] * 8, *text][-run:]
        ]
        allowed = self.allowed[request * (NODES + 1) + max(matches)[1]]
        return self.unguessed[request].keys() - allowed - {-1}


@pytest.mark.parametrize("rows", [2, NODES + 1])
@pytest.mark.parametrize("seed", range(3))
def test_a_candidate_that_was_forbidden_after_the_same_run_loses_its_chance(device, seed, rows):
    step = Step(device, seed)
    step.mask(rows)
    expected = [step.expected(request, rows) for request in range(3)]
    assert step.doubted() == expected and all(expected)


def test_only_the_same_owner_and_grammar_find_a_sketch_and_only_while_it_is_kept(device):
    step = Step(device)
    step.mask()
    sketches, grammars, owners = step.grammar_sketches
    # Together these two changes lead to the very same entries.
    owners[step.builder.idx_mapping[0]] += 2**31
    grammars[0] -= 1
    grammars[1] = 6
    assert [*map(bool, step.doubted())] == [False, False, True]
    sketches.latest += KEPT.value
    assert not any(step.doubted())


def test_a_request_with_no_tree_of_its_own_leaves_no_sketch(device):
    step = Step(device)
    step.mask(rows=1)
    step.builder.trees.tokens[:, 1:] = -1
    step.mask()
    assert not step.grammar_sketches.sketches.table.any()


@pytest.mark.emulated
@pytest.mark.parametrize("memory", [0, 256])
def test_far_fewer_rows_go_to_forbidden_nodes(models, monkeypatch, memory):
    forbidden, build = [], TreeMasker.grammar_bitmask

    def count(masker, *step):
        masks = build(masker, *step)
        forbidden.append(int((masks.of_node < 0).sum()))
        return masks

    def generate(salt):
        forbidden.clear()
        params = greedy(24, structured_outputs=StructuredOutputsParams(regex="[abc]{99}"))
        run = tree.generate([random_prompts(9)[0] | {"cache_salt": salt}], params)
        return run.tokens, sum(forbidden) / len(forbidden)

    monkeypatch.setattr(TreeMasker, "grammar_bitmask", count)
    settings = {"tree": "best-first", "nodes": 7, "memory": memory}
    with engine_with(models, "dflash", settings) as tree:
        tokens, guessed = generate("one")
        monkeypatch.setattr(TunedBuilder, "see_masks", lambda *unused: GrammarClues())
        same_tokens, unguessed = generate("another")
    assert tokens == same_tokens and guessed < 0.6 * unguessed
