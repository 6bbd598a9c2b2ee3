"""The operators of Triton's tensors get short cuts to numpy, as short_cuts.py explains."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from graft.emulator.short_cuts import PLAIN, ShortCut, converted, kind_of, with_short_cut


def _truncating_division(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left - np.fmod(left, right)) // right


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda left, right: function(right, left)


OPERATORS: dict[str, Callable[..., Any]] = {
    "__add__": np.add,
    "__radd__": np.add,
    "__sub__": np.subtract,
    "__rsub__": _reflected(np.subtract),
    "__mul__": np.multiply,
    "__rmul__": np.multiply,
    "__truediv__": np.divide,
    "__floordiv__": _truncating_division,
    "__mod__": np.fmod,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__xor__": np.bitwise_xor,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
    "__ne__": np.not_equal,
}
_LOGIC = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_SIGNED = {"int32", "int64", "int"}


def install() -> None:
    for name, function in OPERATORS.items():
        plan = functools.partial(_plan, function)
        setattr(tl.tensor, name, with_short_cut(getattr(tl.tensor, name), plan))


def _plan(
    function: Callable[..., Any], result: tl.tensor, left: tl.tensor, right: Any, **unused: Any
) -> ShortCut | None:
    kinds, result_kind = {kind_of(left), kind_of(right)}, kind_of(result)
    if unused:
        return None
    if left.dtype.is_ptr():
        if function is not np.add or kind_of(right) not in _SIGNED or _is_unsigned(right):
            return None
        width = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointer, offset: pointer + (width * np.int64(offset)).astype(np.uint64)
    if result_kind == "int1":
        if function in _LOGIC:
            return function if kinds == {"int1"} else None
        is_signed = kinds <= _SIGNED and not _is_unsigned(right)
        # numpy defines != for NaN in another way.
        is_float = kinds == {"fp32"} and function is not np.not_equal
        return function if is_signed or is_float else None
    if result_kind not in PLAIN or not kinds <= {*PLAIN, "int", "float"}:
        return None
    if result_kind != kind_of(left) and (function is np.right_shift or "float" in kinds):
        return None  # the shift follows the left operand's sign, and a float's size its value
    dtype = PLAIN[result_kind]
    if result.handle.data.dtype != dtype:
        return None
    return lambda one, other: function(converted(one, dtype), converted(other, dtype))


def _is_unsigned(operand: Any) -> bool:
    """Triton takes a plain number from 2**31 on for an unsigned one."""
    operand = operand.value if type(operand) is tl.constexpr else operand
    return type(operand) is int and operand >= 2**31
