"""The recurrent kernels, against each path run on its own."""

import random

import pytest
import torch

from graft.experimental.tree.layers.recurrent.commit import Stack, commit
from graft.experimental.tree.layers.recurrent.convolve import convolve, list_taps
from graft.experimental.tree.layers.recurrent.forward import Pass
from graft.experimental.tree.layers.rows import TreeRows
from tests.tree.layers.recurrent_reference import Layer
from tests.tree.random_trees import path_to, random_batch

KINDS = ("delta", "mamba", "convolution")
ODD = (2, 4, 24, 20)  # key heads, heads, key size, value size
REAL = {"delta": (16, 32, 128, 128), "mamba": (8, 128, 128, 80), "convolution": (4, 8, 128, 128)}
KDAS = ("kda", "bounded")
REAL |= dict.fromkeys(KDAS, (16, 16, 128, 128))
COLUMNS = 3


class Step:
    """One batch through two layers, each with a block table of its own."""

    mean_rows = None

    def __init__(self, device, kind, nodes, contexts, shape=ODD, dtype=torch.float32, depth=9):
        torch.manual_seed(nodes)
        self.batch = batch = random_batch(device, nodes, nodes, contexts, max_depth=depth)
        self.block_size, blocks = max(16, nodes + 1), len(contexts) * COLUMNS + 1
        self.lengths = batch.query_start_loc.diff() + torch.tensor(contexts, device=device).int()
        self.layers = [Layer(kind, shape, blocks, batch.trees, dtype, device) for _ in range(2)]
        self.tables = [
            (1 + torch.randperm(blocks - 1)).view(-1, COLUMNS).int().to(device) for _ in range(2)
        ]
        width = self.layers[0].channels + self.layers[0].times + self.layers[0].heads
        self.rows = torch.randn(2, len(batch.input_ids), width).to(device, dtype)
        self.tokens = batch.trees.tokens[batch.idx_mapping].tolist()
        for request, start, parents in batch.requests():
            for node in range(len(parents)):
                if not self.is_live(request, node):
                    self.rows[:, start + node] = torch.nan

    def is_live(self, request, node):
        return node == 0 or self.tokens[request][node] >= 0

    def block(self, index, request, position=None):
        """By default, the one that holds the request's state."""
        position = self.lengths[request] - 1 if position is None else position
        return int(self.tables[index][request, position // self.block_size])

    def forward(self, index):
        layer, trees, starts = self.layers[index], self.batch.trees, self.batch.query_start_loc
        sizes = (self.block_size, (self.mean_rows or trees.size) * len(self.lengths), trees.size)
        rows = TreeRows(starts, self.lengths, self.tables[index], *sizes)
        inputs, times, steps = self.rows[index].split([layer.channels, layer.times, layer.heads], 1)
        taps = list_taps(
            rows._replace(num_tokens=len(inputs)), trees, layer.convolution.weight.shape[1]
        )
        mixed = convolve(inputs, layer.convolution, taps, trees)
        if layer.recurrence is None:
            return mixed
        out = mixed.new_empty(len(mixed), *layer.recurrence.states.shape[1:3])
        steps = None if layer.kind == "mamba" else steps
        Pass(trees, rows, taps, None).recur(layer.recurrence, mixed, times, steps, out)
        return out.flatten(1)

    def reference(self, index, request):
        """By node whose whole path is live: the memory after it, and its output."""
        layer, start = self.layers[index], self.batch.query_start_loc[request]
        before = layer.memory(self.block(index, request))
        if not self.batch.contexts[request]:
            before = [torch.zeros_like(each) for each in before]
        results = {0: layer.step(before, self.rows[index, start])}
        for node, parent in enumerate(self.batch.parents[request]):
            if node and parent in results and self.is_live(request, node):
                results[node] = layer.step(results[parent][0], self.rows[index, start + node])
        return results

    def check_forward(self, tolerance):
        layer = self.layers[0]
        before, out = layer.memory(slice(None))[1], self.forward(0)
        for request, start, _ in self.batch.requests():
            results = self.reference(0, request)
            expected = torch.stack([output for _, output in results.values()])
            error = out[[start + node for node in results]] - expected
            assert error.abs().max() <= tolerance * expected.abs().max()
        assert out.isfinite().all()
        assert torch.equal(layer.memory(slice(None))[1], before)

    def check_commit(self, generator):
        """Returns the number of paths that reached the end of a block."""
        batch, expected, accepted, crossings = self.batch, {}, [], 0
        for request, _, parents in batch.requests():
            results = [self.reference(index, request) for index in range(2)]
            last = generator.choice(list(results[0])) if request else max(results[0])
            path, context = path_to(parents, last), batch.contexts[request]
            batch.trees.paths[batch.idx_mapping[request], : len(path)] = torch.tensor(path)
            accepted.append(len(path))
            for node in path[-(context + 1) % self.block_size :][:1]:
                crossings += 1
                expected |= {
                    (i, self.block(i, request, context)): results[i][node][0] for i in (0, 1)
                }
            expected |= {(i, self.block(i, request)): results[i][last][0] for i in (0, 1)}
        blocks = [(i, block) for i in (0, 1) for block in range(self.tables[0].numel() + 1)]
        expected = {(i, block): self.layers[i].memory(block) for i, block in blocks} | expected

        for index in range(2):
            self.forward(index)
        members = zip(self.layers, self.tables, strict=True)
        (stack,) = Stack.all_of(
            [(own.convolution, own.recurrence, table) for own, table in members]
        )
        accepted = torch.tensor(accepted, dtype=torch.int32, device=self.lengths.device)
        commit(stack, batch.query_start_loc, self.lengths, accepted, self.block_size, batch.trees)
        for (index, block), memory in expected.items():
            found = self.layers[index].memory(block)
            torch.testing.assert_close(found, tuple(memory), atol=1e-4, rtol=1e-4)
        return crossings


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nodes", [1, 20, 150])
def test_each_node_gets_the_output_of_its_own_path(device, kind, nodes):
    Step(device, kind, nodes, contexts=[5, 0, 15]).check_forward(2e-5)


@pytest.mark.parametrize("kind", KDAS)
@pytest.mark.parametrize("nodes", [1, 20, 63])
def test_so_it_does_with_a_decay_for_each_channel(device, kind, nodes):
    Step(device, kind, nodes, contexts=[5, 0, 15]).check_forward(2e-5)


def test_the_strongest_decay_does_not_overflow_on_a_deep_path(device):
    step = Step(device, "bounded", 63, contexts=[5], depth=63)
    trees, slot = step.batch.trees, step.batch.idx_mapping[0]
    step.batch.parents[0], step.tokens = [0, *range(63)], [[0] * 64]
    trees.parents[slot], trees.depths[slot] = torch.tensor(step.batch.parents[0]), torch.arange(64)
    trees.tokens.zero_()
    step.rows.normal_()
    step.layers[0].recurrence.time_bias[::2] = 1000  # a log-decay of -5, and of -315 in all
    step.check_forward(2e-5)


@pytest.mark.parametrize("kind", ["delta", "mamba"])
@pytest.mark.parametrize(("nodes", "mean_rows"), [(31, 8), (63, 16), (63, 32)])
def test_a_tree_far_above_the_steps_mean_is_solved_in_tiles(device, kind, nodes, mean_rows):
    step = Step(device, kind, nodes, contexts=[5, 0, 15])
    step.mean_rows = mean_rows
    assert step.batch.query_start_loc.diff().max() > max(16, mean_rows)
    step.check_forward(2e-5)


def test_a_deep_path_that_repeats_one_key_keeps_its_precision(device):
    step = Step(device, "delta", 63, contexts=[5], depth=63)
    step.rows[:] = step.rows[:, :1]
    step.batch.trees.tokens.clamp_(min=0)
    step.tokens = [[0] * 64]
    step.layers[0].recurrence.rates.fill_(-9)
    assert step.batch.trees.depths.max() >= 15
    step.check_forward(2e-5)


@pytest.mark.parametrize("kind", [*KINDS, "bounded"])
@pytest.mark.parametrize("nodes", [1, 7, 15])
def test_the_commit_leaves_the_state_of_the_path_and_that_at_a_blocks_end(device, kind, nodes):
    step = Step(device, kind, nodes, contexts=[15, 0, 14, 16, 13, 31])
    assert step.check_commit(random.Random(nodes)) >= 2


def test_over_many_tokens_the_state_strays_no_further_than_with_vllms_decode_kernels(device):
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent

    tokens, shape, dtype, noise = 2000, REAL["delta"], torch.bfloat16, 0
    if device.type == "cpu":
        from graft.emulator import recurrence

        recurrence.install()
        tokens, shape, dtype, noise = 12, (2, 2, 16, 16), torch.float32, 1e-6
    step = Step(device, "delta", 15, [5], shape, dtype, depth=4)
    layer, trees, block = step.layers[0], step.batch.trees, step.block(0, 0)
    layer.recurrence = layer.recurrence._replace(
        rule=layer.recurrence.rule._replace(step_scale=1.0)
    )
    layer.recurrence.rates.sub_(4)  # a long memory, in which errors add up
    trees.tokens.clamp_(min=0)
    path = path_to(step.batch.parents[0], int(trees.depths[step.batch.idx_mapping[0]].argmax()))
    trees.paths[step.batch.idx_mapping[0], : len(path)] = torch.tensor(path)
    (stack,) = Stack.all_of([(layer.convolution, layer.recurrence, step.tables[0])])
    accepted, place = torch.tensor([[len(path)], [block]], dtype=torch.int32, device=device)
    exact, weight = layer.memory(block), layer.convolution.weight
    windows, states = layer.convolution.windows[:, :3].clone(), layer.recurrence.states.clone()
    constants = (layer.recurrence.rates, layer.recurrence.time_bias, 1.0, states)

    for _ in range(tokens // len(path)):
        step.rows.normal_()
        step.forward(0)
        commit(
            stack,
            step.batch.query_start_loc,
            step.lengths,
            accepted.clone(),
            step.block_size,
            trees,
        )
        for row in step.rows[0, path]:
            exact, _ = layer.step(exact, row)
            inputs, *gates = row[None].split([layer.channels, layer.heads, layer.heads], 1)
            mixed = causal_conv1d_update(inputs, windows.mT, weight, None, "silu", place)
            out = mixed.new_empty(1, 1, *states.shape[1:3])
            fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode(
                mixed, *gates, *constants, out, place, use_qk_l2norm_in_kernel=True
            )
    ours, stock = (
        float((each[block] - exact[1]).norm() / exact[1].norm())
        for each in (layer.recurrence.states, states)
    )
    print(f"FIGURE state error after {tokens} tokens: ours {ours:.2e}, vLLM's {stock:.2e}")
    assert ours <= stock + noise < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nodes", [15, 31, 63, 127])
def test_real_shapes_in_bfloat16(device, kind, nodes):
    step = Step(device, kind, nodes, [nodes - 1, 0, 5], REAL[kind], torch.bfloat16)
    step.check_forward(0.02)
    step.check_commit(random.Random(nodes))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KDAS)
@pytest.mark.parametrize("nodes", [7, 15, 31, 63])
def test_kda_at_its_real_shape_in_bfloat16(device, kind, nodes):
    test_real_shapes_in_bfloat16(device, kind, nodes)
