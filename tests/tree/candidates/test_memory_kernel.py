"""The memory's table, and the builder and calibration that read it."""

import random

import pytest
import torch
import triton
import triton.language as tl

from graft.experimental.tree.builders.calibration import learn
from graft.experimental.tree.candidates.answers import CONTEXT, Answer
from graft.experimental.tree.candidates.lookup import extend
from graft.experimental.tree.candidates.memory import Memory, memorize, recall, warm_up
from tests.tree.builders.test_tuned_kernel import Builder, assert_likeliest_paths, children

FIRST, SECOND = 2**42 + 5, 5  # owners


@triton.jit
def _recall_kernel(found_ptr, runs_ptr, table_ptr, expired_ptr, owner, ENTRIES: tl.constexpr):
    row, order = tl.arange(0, 256)[:, None], tl.arange(0, 4)[None, :]
    hashes = tl.zeros([256, 4], tl.int64)
    for step in tl.static_range(8):
        hashes = extend(hashes, tl.load(runs_ptr + row * 8 + step), order)
    expired, owner = tl.load(expired_ptr), owner.to(tl.int64)
    found = recall(table_ptr, owner, expired, hashes, order, row + order >= 0, ENTRIES)
    tl.store(found_ptr + row * 4 + order, found)


def recalled(memory, owner, runs):
    """For each run of 8 tokens, what followed its last 1, 2, 4 and 8."""
    padded = torch.tensor((runs * 256)[:256], device=memory.table.device)
    found = padded.new_empty(256, 4)
    _recall_kernel[(1,)](found, padded, memory.table, memory.expired, owner, len(memory.table))
    return found[: len(runs)].tolist()


def reference(answers, capacity):
    """{(owner, run): token}, over the last `capacity` tokens."""
    kept = [(*each, end) for each in answers for end in range(CONTEXT, len(each.tokens))]
    return {
        (owner, tuple(tokens[end - length : end])): tokens[end]
        for owner, tokens, end in kept[-capacity:]
        for length in (1, 2, 4, 8)
    }


def runs_of(answers):
    ends = [(tokens, end) for _, tokens in answers for end in range(CONTEXT, len(tokens))]
    return [tokens[end - CONTEXT : end] for tokens, end in ends]


def roomy(capacity, device):
    """With so many entries that none collide."""
    memory = Memory.allocate(4, 2**17, device)
    memory.capacity = capacity
    return memory


def random_answers(generator, count, tokens, longest):
    return [
        Answer(
            generator.choice([FIRST, SECOND]),
            generator.choices(tokens, k=CONTEXT + generator.randint(1, longest)),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(("capacity", "written"), [(300, 0), (60, 0), (7, 0), (60, 2**32 - 50)])
def test_an_owner_recalls_its_latest_answers_and_the_oldest_tokens_go_first(
    device, capacity, written
):
    generator, memory = random.Random(capacity), roomy(capacity, device)
    answers = random_answers(generator, 7, [0, 1, 2, 2**20 - 1], 36)
    memory.written = written
    for batch in (answers[:1], answers[1:]):
        memorize(memory, batch)
    expected, runs = reference(answers, capacity), runs_of(answers)
    for owner in (FIRST, SECOND):
        assert recalled(memory, owner, runs) == [
            [expected.get((owner, tuple(run[-n:])), -1) for n in (1, 2, 4, 8)] for run in runs
        ]


def test_collisions_leave_the_same_table_however_the_writes_are_grouped(device):
    answers = random_answers(random.Random(0), 12, range(50), 40)
    together, apart = Memory.allocate(1, 16, device), Memory.allocate(1, 16, device)
    memorize(together, answers)
    for answer in answers:
        memorize(apart, [answer])
    assert together.table.count_nonzero() > 200 and torch.equal(together.table, apart.table)


def test_an_entry_with_the_same_place_and_fingerprint_is_not_found_by_another_owner(device):
    answer, memory = Answer(FIRST, [*range(30)]), roomy(100, device)
    memorize(memory, [answer])
    runs = runs_of([answer])
    assert recalled(memory, FIRST, runs) == [[token] * 4 for token in range(CONTEXT, 30)]
    # Now it is as if the second owner had written runs whose hashes are the first's.
    memory.table[:, 1] ^= (FIRST ^ SECOND) << 20
    assert recalled(memory, FIRST, runs) == [[-1] * 4] * len(runs)


def test_warming_up_writes_nothing(device):
    memory = Memory.allocate(1, 16, device)
    warm_up(memory)
    assert not memory.table.any() and memory.written == 0


class Remembering(Builder):
    def __init__(self, device, *sizes, seed=0):
        super().__init__(device, *sizes, seed=seed)
        answers = random_answers(self.generator, 6, [0, 1, 2, 40], 30)
        self.memory, self.known = roomy(500, device), reference(answers, 500)
        self.owners = [FIRST, SECOND, SECOND]
        self.memory.owners[self.idx_mapping] = torch.tensor(self.owners, device=device)
        memorize(self.memory, answers)

    def reference_inputs(self, request):
        owner = self.owners[request]
        own = {run: token for (writer, run), token in self.known.items() if writer == owner}
        return *super().reference_inputs(request), own


@pytest.mark.parametrize(("nodes", "lists", "count"), [(20, 0, 1), (20, 2, 2), (24, 3, 32)])
def test_nodes_are_the_likeliest_paths_with_what_the_owner_remembers(device, nodes, lists, count):
    builder = Remembering(device, nodes, lists, count, seed=lists)
    builder.calibration.weights[:, 12:] += 1
    assert_likeliest_paths(builder, nodes)
    assert (builder.evidence.tokens == 40).any()  # which only the memory holds


def test_the_plain_chain_ignores_the_memory(device):
    builder = Remembering(device, 5, 0, 1)
    builder.trees.is_chain.fill_(1)
    builder.build(5)
    assert 0 < builder.evidence.matches.max() < 16


def test_the_memorys_weights_are_learned_with_the_others(device):
    builder, last = Remembering(device, 3, 1, 2), [40, 1, 77]
    builder.build(3)
    weights, slopes, curvatures = builder.calibration.weights[0].cpu().clone(), 0, 0
    for request, sampled in enumerate(last):
        features, chances = children(builder.texts[request], (), *builder.reference_inputs(request))
        table = torch.tensor([*features.values()])
        slopes += torch.tensor(features.get(sampled, features[None])) - chances @ table
        curvatures += chances @ (table - chances @ table) ** 2
        builder.texts[request].append(sampled)

    progress = (builder.lengths(), builder.by_slot(torch.tensor(last)), builder.idx_mapping)
    outcome = (*progress, torch.ones_like(builder.idx_mapping), builder.trees)
    learn(builder.calibration, builder.evidence, builder.lookup, *outcome, has_memory=True)
    expected = weights + (slopes / (8 + 5 * curvatures)).clamp(-1, 1)
    torch.testing.assert_close(builder.calibration.weights[0].cpu(), expected, atol=1e-4, rtol=0)
    assert (expected != weights)[10:].sum() >= 3
