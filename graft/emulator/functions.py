"""Triton's commonest functions get short cuts to numpy, as short_cuts.py explains."""

from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import interpreter_builder

from graft.emulator.short_cuts import PLAIN, Plan, ShortCut, converted, kind_of, with_short_cut

_NUMBERS = {*PLAIN, "int", "float"}


def install() -> None:
    plans: dict[str, Plan] = {
        "load": _load,
        "store": _store,
        "where": _where,
        "program_id": _program_id,
    }
    for name, plan in plans.items():
        setattr(tl, name, with_short_cut(getattr(tl, name), plan))
    for name, method in {"to": _to, "__getitem__": _new_axes}.items():
        setattr(tl.tensor, name, with_short_cut(getattr(tl.tensor, name), method))


def _spread(value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if type(value) is np.ndarray and value.shape == shape:
        return value.astype(dtype, copy=False)
    spread = np.empty(shape, dtype)
    spread[...] = converted(value, dtype)
    return spread


def _load(
    result: tl.tensor, pointer: tl.tensor, mask: Any = None, other: Any = None, **hints: Any
) -> ShortCut | None:
    dtype, shape = PLAIN.get(kind_of(result)), result.handle.data.shape
    if dtype is None or kind_of(mask) not in ("int1", "NoneType"):
        return None
    if kind_of(other) not in {*_NUMBERS, "NoneType"} or shape != pointer.handle.data.shape:
        return None
    if (kind_of(other), kind_of(result)) == ("float", "fp64"):  # Triton rounds it to 32 bits first
        return None
    everywhere, zeros = np.ones(shape, bool), np.zeros(shape, dtype)

    def load(pointer: np.ndarray, mask: Any = None, other: Any = None, **hints: Any) -> Any:
        mask = everywhere if mask is None else _spread(mask, shape, bool)
        return memory.load(
            pointer, mask, zeros if other is None else _spread(other, shape, dtype), dtype
        )

    return load


def _store(
    result: tl.tensor, pointer: tl.tensor, value: Any, mask: Any = None, **hints: Any
) -> ShortCut | None:
    dtype, shape = PLAIN.get(pointer.dtype.element_ty.name), pointer.handle.data.shape
    if dtype is None or kind_of(value) not in _NUMBERS or kind_of(mask) not in ("int1", "NoneType"):
        return None
    shapes = [each.handle.data.shape for each in (value, mask) if type(each) is tl.tensor]
    if np.broadcast_shapes(shape, *shapes) != shape or (kind_of(value), dtype.name) == (
        "float",
        "float64",
    ):
        return None
    everywhere = np.ones(shape, bool)

    def store(pointer: np.ndarray, value: Any, mask: Any = None, **hints: Any) -> None:
        mask = everywhere if mask is None else _spread(mask, shape, bool)
        memory.store(pointer, _spread(value, shape, dtype), mask)

    return store


def _where(result: tl.tensor, condition: Any, x: Any, y: Any) -> ShortCut | None:
    dtype, kinds = PLAIN.get(kind_of(result)), {kind_of(x), kind_of(y)}
    if dtype is None or kind_of(condition) != "int1" or not kinds <= _NUMBERS:
        return None
    if "float" in kinds and kind_of(result) not in kinds:  # its size would follow its value
        return None
    return lambda condition, x, y: np.where(condition, converted(x, dtype), converted(y, dtype))


def _program_id(result: tl.tensor, axis: Any) -> ShortCut:
    return lambda axis: np.array([interpreter_builder.grid_idx[axis]], np.int32)


def _to(result: tl.tensor, source: tl.tensor, *dtype: Any, **options: Any) -> ShortCut | None:
    target = PLAIN.get(kind_of(result))
    if target is None or kind_of(source) not in PLAIN or options or len(dtype) != 1:
        return None
    return lambda source, dtype: source.astype(target, copy=False)


def _new_axes(result: tl.tensor, source: tl.tensor, axes: Any) -> ShortCut:
    shape = result.handle.data.shape
    return lambda source, axes: source.reshape(shape)
