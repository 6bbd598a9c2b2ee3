"""Bad words and thinking budgets, against plain references on each node's whole history."""

import itertools
import random

import pytest
import torch

from graft.experimental.tree.verify.bad_words import BadWords, ban_bad_words
from graft.experimental.tree.verify.history import Text
from graft.experimental.tree.verify.thinking import FORCED, Thinking, force_thinking_ends
from tests.tree.random_trees import path_to, random_batch

VOCABULARY, LONGEST = 3, 12


class Case:
    def __init__(self, device, seed, nodes):
        self.device, self.generator = device, random.Random(seed)
        self.batch = batch = random_batch(device, seed, nodes, [5] * 6, VOCABULARY)
        self.idx_mapping = range(len(batch.trees.parents))
        self.texts = [self.tokens(self.generator.randint(1, LONGEST)) for _ in self.idx_mapping]
        self.prompts = [self.generator.randint(1, len(text)) for text in self.texts]
        lengths = self.tensor([*map(len, self.texts)])
        self.text = Text(self.table(self.texts), lengths, self.tensor(self.prompts))
        rows, self.histories, tokens = [], [], batch.trees.tokens.tolist()
        for slot, parents in zip(batch.idx_mapping.tolist(), batch.parents, strict=True):
            for node in range(len(parents)):
                rows.append((slot, node))
                path = [tokens[slot][each] for each in path_to(parents, node)[1:]]
                self.histories.append((slot, self.texts[slot] + path))
        self.rows = self.tensor(rows).T.contiguous()
        self.logits = torch.zeros(len(rows), VOCABULARY, device=device)

    def tokens(self, count):
        return self.generator.choices(range(VOCABULARY), k=count)

    def tensor(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def table(self, lists):
        """Padded with what an earlier request might have left."""
        width = 1 + max(map(len, lists))
        return self.tensor([each + self.tokens(width - len(each)) for each in lists])


def ends_with(tokens, word):
    return len(word) <= len(tokens) and tokens[len(tokens) - len(word) :] == word


def last_place(tokens, word):
    places = range(len(tokens))
    return max((at for at in places if tokens[at : at + len(word)] == word), default=-1)


@pytest.mark.parametrize(("seed", "nodes"), [(0, 1), (1, 15), (2, 40), (3, 255)])
def test_a_bad_word_is_banned_where_the_output_and_the_path_lead_up_to_it(device, seed, nodes):
    case = Case(device, seed, nodes)
    sizes = [[], [1, 2], [2, 3, 3], [4] * 8 + [6] * 32]
    words = [[*map(case.tokens, sizes[slot % 4])] for slot in case.idx_mapping]
    state = BadWords(
        case.table([[*itertools.chain(*each)] for each in words]),
        case.table([[0, *itertools.accumulate(map(len, each))] for each in words]),
        case.tensor([*map(len, words)]),
    )
    expected = torch.zeros(case.logits.shape)
    for row, (slot, history) in enumerate(case.histories):
        for *lead, last in words[slot]:
            if ends_with(history[case.prompts[slot] :], lead):
                expected[row, last] = -torch.inf

    ban_bad_words(case.logits, *case.rows, state, 40, case.text, case.batch.trees)
    assert torch.equal(case.logits.cpu(), expected)
    assert expected.isinf().any()


@pytest.mark.parametrize(
    ("nodes", "start", "end", "forced"),
    [(3, [0], [1], [1]), (40, [0], [1, 2], [2, 2, 1, 2]), (255, [0, 0], [1, 0, 2], [1, 0, 2])],
)
def test_the_end_is_forced_where_the_path_has_spent_the_budget(device, nodes, start, end, forced):
    case = Case(device, nodes, nodes)
    budgets = [slot % 5 - 1 for slot in case.idx_mapping]
    places = ([last_place(text, marker) for text in case.texts] for marker in (start, end))
    state = Thinking(*map(case.tensor, (budgets, *places, start, end, forced)))
    expected = torch.zeros(case.logits.shape)
    for row, (slot, history) in enumerate(case.histories):
        began = last_place(history, start)
        spent = len(history) - began - len(start)
        if began > last_place(history, end) and 0 <= budgets[slot] <= spent:
            done = max(part for part in range(len(forced)) if ends_with(history, forced[:part]))
            expected[row, forced[done]] = FORCED.value

    force_thinking_ends(case.logits, *case.rows, state, case.text, case.batch.trees)
    assert torch.equal(case.logits.cpu(), expected)
    assert expected.any()
