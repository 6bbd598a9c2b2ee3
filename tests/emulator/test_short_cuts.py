"""Each short cut gives exactly what the interpreter's own code does."""

import itertools

import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from graft.emulator.arithmetic import OPERATORS

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("device")]

NUMBERS = (tl.int64, tl.int32, tl.uint32, tl.uint64, tl.int8, tl.float32, tl.float64, tl.int1)
PLAIN = [-7, 5, 2**31 - 1, 2**31 + 3, 2**33, 0.1, -float("inf"), tl.constexpr(3)]


def tensors(seed, kinds=NUMBERS, shapes=([4, 1], [1, 8])):
    generator = np.random.default_rng(seed)
    for shape in shapes:
        values = tl.zeros(shape, tl.int64)
        values.handle.data[:] = generator.integers(-3, 3, shape) * (2**29 + 2**40) + 3
        yield from (tl.tensor.to.__wrapped__(values, kind) for kind in kinds)


def compare(operation, cases, least):
    """`cases` gives the operands for a seed. The first seed's results become the models."""
    compared = 0
    for operands in itertools.chain(cases(0), cases(1)):
        try:
            expected = operation.__wrapped__(*operands)
        except Exception as error:  # such as the product of two pointers
            with pytest.raises(type(error)):
                operation(*operands)
            continue
        result, compared = operation(*operands), compared + 1
        assert result.type == expected.type
        np.testing.assert_array_equal(result.handle.data, expected.handle.data, strict=True)
    assert compared >= least


def pointers_to(memory, kind):
    pointers = tl.zeros([4, 8], tl.int64)
    pointers.handle.data[:] = memory.ctypes.data + memory.itemsize * np.arange(32).reshape(4, 8)
    return pointers.to(tl.pointer_type(kind))


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    def cases(seed):
        operands = [*tensors(seed, (*NUMBERS, tl.pointer_type(tl.int32)))]
        return itertools.product(operands, [*operands, *PLAIN])

    compare(getattr(tl.tensor, name), cases, 100)


def test_where():
    def cases(seed):
        operands = [*tensors(seed), *PLAIN]
        return itertools.product([next(tensors(seed + 2)) > 0], operands, operands)

    compare(tl.where, cases, 500)


def test_conversions_and_new_axes():
    compare(tl.tensor.to, lambda seed: itertools.product(tensors(seed), NUMBERS), 200)
    axes = [(slice(None), None), (None, slice(None)), None]
    compare(
        tl.tensor.__getitem__, lambda seed: itertools.product(tensors(seed, shapes=[[4]]), axes), 40
    )


@pytest.mark.parametrize("kind", [tl.int32, tl.int64, tl.float32, tl.float64])
def test_loads_and_stores(kind):
    ours, theirs = np.arange(64).astype(kind.name.replace("fp", "float")).reshape(2, 32)

    def cases(seed):
        masks = [None, *(each > 0 for each in tensors(seed, [tl.int64]))]
        return itertools.product(masks, [*tensors(seed), *PLAIN])

    source = pointers_to(ours, kind)
    compare(tl.load, lambda seed: [(source,), *((source, *each) for each in cases(seed))], 60)
    for mask, value in itertools.chain(cases(0), cases(1)):
        ours[:] = theirs[:] = 9
        tl.store(source, value, mask=mask)
        tl.store.__wrapped__(pointers_to(theirs, kind), value, mask=mask)
        np.testing.assert_array_equal(ours, theirs)


def test_program_ids():
    def cases(seed):
        interpreter_builder.set_grid_dim(9, 9, 9)
        for place in itertools.permutations([seed, 4, 7]):
            interpreter_builder.set_grid_idx(*place)
            yield from ((axis,) for axis in range(3))

    compare(tl.program_id, cases, 36)


@pytest.mark.parametrize("kind", [tl.float32, tl.int64])
def test_a_comparison_of_scalars_can_be_spread_over_a_mask(kind):
    one = tl.full([], 1, kind)
    mask = (tl.arange(0, 4) < 3) & ((one > 0) & (one < 2))
    assert mask.handle.data.tolist() == [True, True, True, False]
