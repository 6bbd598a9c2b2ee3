"""The lookup, the tuned builder and its calibration, which share their state."""

import heapq
import math
import random

import pytest
import torch

from graft.experimental.tree.builders.calibration import Calibration, Evidence, learn
from graft.experimental.tree.builders.tuned_kernel import Scratch, build_tuned
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.candidates.lookup import Lookup, remember
from graft.experimental.tree.trees import Trees
from tests.tree.random_trees import path_to

LISTED, LISTED_WITH_MEMORY = 27, 23  # of the drafter's choices, that get a lane
RUNS = (1, 2, 4, 8)


def children(text, path, choices, weights, memory=None):
    """{token: features}, with None for any other token, and their chances.

    `memory` gives the token that followed each run in earlier answers.
    """
    listed = LISTED if memory is None else LISTED_WITH_MEMORY
    tokens, scores = (part[len(path)][:listed] if len(path) < len(part) else [] for part in choices)
    own = {tuple(text[end - n : end]): text[end] for n in RUNS for end in range(n, len(text))}
    drafted, sources = dict(zip(tokens, scores, strict=True)), []
    for table in [own] if memory is None else [own, memory]:
        runs = [tuple([*text, *path][-n:]) if n <= len(text) + len(path) else () for n in RUNS]
        sources.append([table.get(run, -1) for run in runs])
        for token in sources[-1]:
            if token >= 0:
                drafted.setdefault(token, scores[-1] - 1 if scores else 0)
    drafted[None] = math.log(max(1 - sum(map(math.exp, scores)), 1e-6))
    deep, features = math.log(len(path) + 1), {}
    for token, score in drafted.items():
        features[token] = [score, score * deep, token is None, (token is None) * deep]
        for found in sources:
            features[token] += [(token in found) * deep, (token in found) * score]
            features[token] += [token == each for each in found]
    table = torch.tensor([*features.values()])
    return features, (table @ weights[0 if scores else 1, : table.shape[1]]).softmax(0)


def likeliest_paths(text, inputs, nodes, max_depth):
    heap, taken = [(-1.0, ())], {}
    while heap and len(taken) <= nodes:
        chance, path = heapq.heappop(heap)
        taken[path] = -chance
        for token, share in zip(*children(text, path, *inputs), strict=True):
            if token is not None and len(path) < max_depth:
                heapq.heappush(heap, (chance * float(share), (*path, token)))
    return taken


def assert_likeliest_paths(builder, nodes):
    for request, tree in enumerate(builder.build(nodes)):
        inputs = builder.reference_inputs(request)
        expected = likeliest_paths(builder.texts[request], inputs, nodes + 20, max_depth=9)
        assert [*tree.values()] == pytest.approx([*expected.values()][: nodes + 1], rel=0.01)
        assert tree == pytest.approx({path: expected[path] for path in tree}, rel=0.01)


class Builder:
    memory = grammar_sketches = None
    vocabulary = 2**20

    def __init__(self, device, nodes, lists, count, max_depth=9, seed=0):
        torch.manual_seed(seed)
        self.generator, self.device = random.Random(seed), device
        self.texts = [self.generator.choices(range(3), k=length) for length in (300, 1, 40)]
        self.idx_mapping = torch.tensor([3, 0, 2], device=device)
        self.trees = Trees.allocate(4, nodes, max_depth, device)
        self.lookup = Lookup.allocate(4, 2**20, device)
        self.calibration = Calibration.prior(device)
        self.calibration.weights.add_(0.2 * torch.randn(4, 16).to(device))
        self.evidence, self.scratch = Evidence.like(self.trees), Scratch.like(self.trees)
        top = (2 * torch.randn(3, lists, count + 2)).log_softmax(-1).topk(count)
        self.choices = Choices(top.indices.to(device), top.values.to(device))

    def by_slot(self, values):
        table = torch.zeros(4, *values.shape[1:], dtype=torch.int32, device=self.device)
        return table.index_copy(0, self.idx_mapping, values.int().to(self.device))

    def lengths(self):
        return self.by_slot(torch.tensor([len(text) for text in self.texts]))

    def reference_inputs(self, request):
        choices = [part[request].tolist() for part in self.choices]
        return choices, self.calibration.weights.cpu()

    def build(self, nodes):
        """For each request, {path: chance} in the order of the nodes."""
        text = self.by_slot(torch.tensor([[*text, *[9] * 400][:400] for text in self.texts]))
        for lengths in (self.lengths() // 2, self.lengths()):  # as a text grows
            lengths = torch.maximum(lengths, self.lookup.lengths.int())
            remember(
                self.lookup, text, lengths, self.idx_mapping, torch.ones_like(self.idx_mapping)
            )
        greedy = torch.zeros(4, device=self.device)
        state = (self.lookup, self.calibration, greedy, self.evidence, self.scratch, self.trees)
        step = (self.idx_mapping, nodes, self.memory)
        drafts = build_tuned(
            self.choices, None, *state, *step, None, self.grammar_sketches, self.vocabulary
        )
        self.trees.tokens[self.idx_mapping, 1:] = drafts.int()
        tables = (self.trees.tokens, self.trees.parents, self.scratch.survival)
        return [
            {
                tuple(tokens[step] for step in path_to(parents, node)[1:]): survival[node]
                for node in range(len(tokens))
                if tokens[node] >= 0
            }
            for tokens, parents, survival in zip(
                *(t[self.idx_mapping].tolist() for t in tables), strict=True
            )
        ]


@pytest.mark.parametrize(
    ("size", "nodes", "lists", "count"),
    [(1, 1, 1, 1), (40, 31, 3, 4), (63, 63, 5, 32), (20, 20, 0, 1), (255, 255, 4, 8)],
)
def test_nodes_are_the_likeliest_paths_in_order(device, size, nodes, lists, count):
    assert_likeliest_paths(Builder(device, size, lists, count, seed=size), nodes)


@pytest.mark.parametrize("lists", [0, 5])
def test_a_chain_is_the_drafters_or_else_the_texts(device, lists):
    builder = Builder(device, 15, lists, 4)
    builder.trees.is_chain.fill_(1)
    builder.texts[0] = [*range(20), 0]
    chain = builder.choices.tokens[0, :, 0].tolist() or [*range(1, 10)]
    assert [*builder.build(15)[0]] == [tuple(chain[:n]) for n in range(len(chain) + 1)]


def test_learning_takes_a_damped_newton_step_on_each_accepted_node(device):
    builder = Builder(device, 20, 2, 4)
    trees, weights = builder.build(20), builder.calibration.weights.cpu().clone()
    slopes, curvatures, lengths, last = torch.zeros(4, 16), torch.zeros(4, 16), [], [1, 77, 2]
    for request, (tree, text) in enumerate(zip(trees, builder.texts, strict=True)):
        path = max(tree, key=len)
        nodes = [[*tree].index(path[:depth]) for depth in range(len(path) + 1)]
        builder.trees.paths[builder.idx_mapping[request], : len(nodes)] = torch.tensor(nodes)
        lengths.append(len(nodes))
        for depth, sampled in enumerate([*path, last[request]] if request < 2 else []):
            features, chances = children(text, path[:depth], *builder.reference_inputs(request))
            table, kind = torch.tensor([*features.values()]), int(depth >= 2)
            mean = chances @ table
            slopes[kind, :10] += torch.tensor(features.get(sampled, features[None])) - mean
            curvatures[kind, :10] += chances @ (table - mean) ** 2
        text += [*path, last[request]]
    builder.texts[2].append(0)  # a step with no tree came between, so its evidence is stale

    progress = (builder.lengths(), builder.by_slot(torch.tensor(last)), builder.idx_mapping)
    lengths = torch.tensor(lengths, device=device)
    learn(builder.calibration, builder.evidence, builder.lookup, *progress, lengths, builder.trees)
    expected = weights + (slopes / (8 + 5 * curvatures)).clamp(-1, 1)
    torch.testing.assert_close(builder.calibration.weights.cpu(), expected, atol=1e-4, rtol=0)
    assert (expected != weights).sum() >= 12


def test_nan_scores_leave_the_evidence_finite(device):
    builder = Builder(device, 15, 3, 4)
    builder.choices.scores[0] = torch.nan
    assert len(builder.build(15)[0]) == 16
    assert builder.evidence.chances.isfinite().all() and builder.evidence.drafted.isfinite().all()


@pytest.mark.parametrize("placeholder", [5, 2**20 + 6])
def test_no_node_gets_a_token_past_the_targets_vocabulary(device, placeholder):
    """The drafter lists the tokens up to 9, and the text is full of a media placeholder."""
    builder = Builder(device, 31, lists=3, count=8)
    builder.vocabulary, builder.texts = 5, [[1, placeholder] * 20 + [1]] * 3
    for tree in builder.build(31):
        assert len(tree) > 8 and max(token for path in tree for token in path) == 4
