"""In a graph that serves any batch, the requests with no tree, against one token at a time."""

import itertools
import random

import pytest
import torch

from graft.experimental.tree.layers.recurrent.convolve import list_taps
from graft.experimental.tree.layers.recurrent.forward import Pass
from graft.experimental.tree.layers.recurrent.sequences import Sequences
from graft.experimental.tree.layers.rows import TreeRows
from graft.experimental.tree.trees import Trees
from graft.experimental.tree.verify.place import place
from tests.tree.layers.recurrent_reference import Layer
from tests.tree.layers.test_recurrent import KINDS, ODD, REAL

NODES, BLOCK, PADDING = 3, 1024, 2


class Batch:
    """Chains of `NODES` come first. A sequence is its context, its rows and its checkpoint."""

    def __init__(self, device, kind, num_trees, sequences, shape=ODD, dtype=torch.float32):
        torch.manual_seed(len(sequences))
        self.num_trees, self.requests = num_trees, [(7, NODES + 1, 0)] * num_trees + sequences
        count = len(self.requests)
        self.trees = Trees.allocate(count + PADDING, NODES, NODES, device)
        self.trees.parents[:, 1:] = torch.arange(NODES)
        self.layer = Layer(kind, shape, 2 * count + 1, self.trees, dtype, device)

        def tensor(values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        contexts, rows, checkpoints = zip(*self.requests, *[(0, 0, 0)] * PADDING, strict=True)
        self.starts = [0, *itertools.accumulate(rows)]
        places = (tensor(self.starts), tensor(contexts) + tensor(rows))
        table = tensor([[1 + 2 * each] for each in range(count)] + [[0]] * PADDING)
        tokens = self.starts[-1] + PADDING
        self.rows = TreeRows(*places, table, BLOCK, tokens, NODES + 1, is_on_device=True)
        self.checkpoints = torch.stack([tensor(checkpoints), table[:, 0] + 1], 1)
        self.inputs = torch.randn(tokens, self.layer.channels + 2 * shape[1]).to(device, dtype)
        self.inputs[self.starts[-1] :] = torch.nan
        if num_trees:
            ids, slots = tensor([0] * tokens), torch.arange(num_trees, device=device)
            place(ids, ids.long(), places[0], slots, 0 * places[1], self.trees)

    def forward(self):
        layer, trees = self.layer, self.trees
        taps = list_taps(self.rows, trees, layer.convolution.weight.shape[1])
        batch = Pass(trees, self.rows, taps, Sequences(self.rows, self.checkpoints))
        inputs, times, steps = self.inputs.split([layer.channels, layer.heads, layer.heads], 1)
        mixed = batch.convolve(layer.convolution, inputs)
        if layer.recurrence is None:
            return mixed
        out = mixed.new_empty(len(mixed), *layer.recurrence.states.shape[1:3])
        batch.recur(layer.recurrence, mixed, times, steps if layer.kind == "delta" else None, out)
        return out.flatten(1)

    def check(self, tolerance):
        layer, outputs = self.layer, []
        memories = {block: layer.memory(block) for block in range(2 * len(self.requests) + 1)}
        for request, (context, rows, checkpoint) in enumerate(self.requests):
            memory = memories[1 + 2 * request]
            memory = memory if context else [torch.zeros_like(each) for each in memory]
            for done, row in enumerate(self.inputs[self.starts[request] :][:rows], 1):
                memory, output = layer.step(memory, row)
                outputs.append(output)
                if done == checkpoint:
                    memories[2 + 2 * request] = memory
            if request >= self.num_trees:  # a tree's state waits for the commit
                memories[1 + 2 * request] = memory

        expected = torch.stack(outputs)
        error = self.forward()[: len(expected)] - expected
        assert error.abs().max() <= tolerance * expected.abs().max()
        for block, (window, state) in memories.items():
            found = layer.memory(block)
            assert torch.equal(found[0], window), block
            assert (found[1] - state).norm() <= tolerance * state.norm(), block


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_each_gets_its_outputs_its_state_and_its_checkpoint(device, kind, seed):
    chance, sequences = random.Random(seed), []
    for rows in chance.sample([1, 1, 1, 2, 3, 32, 33, 70], 6):
        sequences.append((chance.choice([0, 9]), rows, chance.choice([0, chance.randint(1, rows)])))
    Batch(device, kind, num_trees=2 * seed, sequences=sequences).check(2e-5)


def test_a_prompt_that_repeats_one_key_keeps_its_precision(device):
    batch = Batch(device, "delta", 0, [(5, 96, 0)])
    batch.inputs[:96] = batch.inputs[:1]
    batch.layer.recurrence.rates.fill_(-9)
    batch.check(2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_real_shapes_in_16_bits(device, kind, dtype):
    sequences = [*[(3, 1, 0)] * 20, (0, 700, 512), (9, 31, 0), (0, 1, 0), (4, 2, 0)]
    Batch(device, kind, 19, sequences, REAL[kind], dtype).check(0.02)
