"""Counting, the table's file, and the tables on the device, each against plain Python."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.errors import GraftError
from graft.experimental.tree.builders.calibration import Calibration, Evidence
from graft.experimental.tree.builders.tuned_kernel import Scratch, build_tuned
from graft.experimental.tree.candidates.choices import Choices
from graft.experimental.tree.candidates.lookup import Lookup, remember
from graft.experimental.tree.candidates.successors import Successors
from graft.experimental.tree.noise import Noise
from graft.experimental.tree.successors import table
from graft.experimental.tree.successors.counting import Writing, count
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place


def random_writings(seed, vocabulary=12, width=5):
    chance, writings = np.random.default_rng(seed), []
    for prompt, answer in ((1, 30), (7, 1), (3, 60)):
        tokens = np.array([chance.permutation(vocabulary)[:width] for _ in range(answer)])
        chances = chance.dirichlet(np.ones(width + 1), answer)[:, 1:]
        writings.append(Writing(chance.integers(4, size=prompt + answer), tokens, np.log(chances)))
    return writings


def as_dicts(made):
    return {
        tuple(run[run >= 0].tolist()): {
            int(token): float(np.exp(np.float32(logprob)))
            for token, logprob in zip(tokens, logprobs, strict=True)
            if token >= 0
        }
        for run, tokens, logprobs in list(zip(*made, strict=True))[::-1]
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_runs_successors_are_its_mean_with_the_shorter_runs_as_one_more_use(seed):
    writings, seen = random_writings(seed), defaultdict(list)
    for text, tokens, logprobs in writings:
        for end, *row in zip(range(len(text) - len(tokens), 999), tokens, np.exp(logprobs)):  # noqa: B905
            for length in (each for each in table.RUNS if each <= end):
                seen[tuple(text[end - length : end])].append(dict(zip(*row, strict=True)))

    def mean(run):
        rows = seen[run] + ([mean(run[len(run) // 2 :])] if len(run) > 1 else [])
        return {t: total / len(rows) for t, total in sum(map(Counter, rows), Counter()).items()}

    found = as_dicts(count(writings))
    for run in seen:
        assert found[run] == pytest.approx(mean(run), rel=0.01)
        assert list(found[run].values()) == sorted(found[run].values(), reverse=True)


def test_a_run_keeps_its_likeliest_successors():
    logprobs = np.log(np.arange(1, 41) / 1000)[None]
    made = count([Writing([1, 2, 3, 4, 5], np.arange(40)[None], logprobs)])
    assert made.tokens.tolist() == [list(range(39, 24, -1))] * 3


@pytest.fixture
def saved(tmp_path):
    table.save(count(random_writings(0)), tmp_path / "table", "words")
    return tmp_path / "table"


def test_a_table_comes_back_whole(saved):
    for read, made in zip(table.load(saved, "words"), count(random_writings(0)), strict=True):
        np.testing.assert_array_equal(read, made)
    assert list(saved.parent.iterdir()) == [saved]


def test_any_damage_is_an_error_that_names_the_file(saved):
    chance, whole = random.Random(0), saved.read_bytes()
    for _ in range(200):
        at = chance.randrange(len(whole) if chance.random() < 0.5 else 300)
        flipped = whole[:at] + bytes([whole[at] ^ chance.randint(1, 255)]) + whole[at + 1 :]
        saved.write_bytes(chance.choice([flipped, whole[:at]]))
        with pytest.raises(GraftError, match=str(saved)):
            table.load(saved, "words")


class Request:
    """One request's builder, with no drafter."""

    def __init__(self, device, text, temperature=0.0):
        self.trees, self.slots = (
            Trees.allocate(2, 7, 7, device),
            torch.ones(1, device=device).long(),
        )
        temperatures = torch.full([2], temperature, device=device)
        self.noise = Noise(gumbel_noised_argmax, temperatures, self.slots.repeat(2), False)
        self.successors, self.device = Successors.allocate(self.trees, self.noise), device
        self.evidence, self.scratch, self.text = (
            Evidence.like(self.trees),
            Scratch.like(self.trees),
            text,
        )

    def build(self):
        """The root's candidates, with their chances."""
        lookup, text = Lookup.allocate(2, 1024, self.device), self.slots.new_tensor([self.text] * 2)
        remember(lookup, text.int(), 0 * text[:, 0] + len(self.text), self.slots, self.slots)
        state = (lookup, Calibration.prior(self.device, True), self.noise.temperatures)
        self.drafts = build_tuned(
            *(Choices.allocate((1, 0, 1), self.device), None, *state, self.evidence, self.scratch),
            *(self.trees, self.slots, 7),
            successors=self.successors,
        )[0]
        tokens, chances = self.evidence.tokens[1, 0], self.evidence.chances[1, 0]
        assert len(set(tokens[tokens >= 0].tolist())) == (tokens >= 0).sum()
        return dict(zip(tokens[tokens >= 0].tolist(), chances[tokens >= 0].tolist(), strict=True))

    def teach(self, rows, path):
        """Each row's chances are given by token."""
        logits = torch.full((8, 64), -50.0, device=self.device)
        for row, chances in enumerate(rows):
            logits[row, list(chances)] = logits.new_tensor(list(chances.values())).log()
        ids, starts = torch.cat([self.slots, self.drafts]), self.slots.new_tensor([0, 8]).int()
        place(ids.int(), 0 * ids, starts, self.slots, 0 * starts, self.trees)
        self.trees.paths[1, : len(path)] = self.slots.new_tensor(path)
        outcome = (starts, self.slots, starts.new_tensor([len(path)]))
        self.successors.teach(logits, self.scratch.hashes, *outcome, self.trees)


def table_of(entries):
    runs = [[-1] * (4 - len(run)) + list(run) for run in entries]
    tokens = [[*each, *[-1] * (15 - len(each))] for each in entries.values()]
    chances = [[*each.values(), *[1] * (15 - len(each))] for each in entries.values()]
    return table.Table(np.int32(runs), np.int32(tokens), np.log(np.float16(chances)))


SHARED = {(4,): {10: 0.5, 11: 0.25}, (3, 4): {12: 0.8}, (1, 2, 3, 4): {13: 0.6}, (10,): {20: 0.9}}


@pytest.mark.parametrize(
    ("text", "run"), [([1, 2, 3, 4], (1, 2, 3, 4)), ([9, 2, 3, 4], (3, 4)), ([4], (4,)), ([5], ())]
)
def test_the_longest_known_run_gives_the_candidates(device, text, run):
    request = Request(device, text)
    request.successors.share(table_of(SHARED))
    assert request.build() == pytest.approx(SHARED.get(run, {}), abs=0.02)


def test_the_tree_follows_the_table_and_a_new_table_replaces_the_old(device):
    request = Request(device, [4])
    request.successors.share(table_of(SHARED))
    request.build()
    assert request.drafts.tolist() == [10, 20, 11, -1, -1, -1, -1]
    request.successors.share(table_of({(5,): {6: 0.5}}))
    assert not request.build()


def test_a_request_learns_from_rejected_rows_too_but_prefers_accepted_ones(device):
    request = Request(device, [4])
    request.successors.share(table_of(SHARED))
    request.build()
    request.teach([{10: 0.25, 30: 0.75}, {31: 1}, {32: 1}, {33: 1}], path=[0, 1])
    likely = lambda: {t: c for t, c in request.build().items() if c > 0.05}  # noqa: E731
    request.text = [7, 4]
    assert likely() == pytest.approx({10: 0.375, 11: 0.125, 30: 0.375}, abs=0.02)
    request.teach([{40: 1}] * 8, path=[0])  # 10 is now rejected, and its row differs
    for token, successors in ((11, {40}), (10, {20, 31}), (4, {10, 11, 40})):
        request.text = [8, token]
        assert likely().keys() == successors
