"""Speeds up Triton's interpreter, by sending its commonest operators straight to numpy.

The interpreter checks and broadcasts the operands anew each time, at ten times the cost of the
arithmetic. Here it does so once for each pair of operand types, and later results copy their type
from that first one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

# Those that numpy defines as Triton does. Division, remainders and shifts differ.
OPERATORS = {
    "__add__": np.add,
    "__sub__": np.subtract,
    "__mul__": np.multiply,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__xor__": np.bitwise_xor,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
}
_SIGNED = {"int32", "int64"}


def install() -> None:
    for name, function in OPERATORS.items():
        setattr(tl.tensor, name, _with_short_cut(getattr(tl.tensor, name), function))


def _with_short_cut(checked: Callable[..., tl.tensor], function: np.ufunc) -> Callable[..., Any]:
    models: dict[Any, tuple[Any, tl.tensor]] = {}

    def operate(left: tl.tensor, right: Any, **options: Any) -> tl.tensor:
        operand = right.value if type(right) is tl.constexpr else right
        if type(operand) is tl.tensor:
            key, value = (left.type.name, operand.type.name), operand.handle.data
        elif type(operand) is int and -(2**31) <= operand < 2**31:
            key, value = (left.type.name, int), operand
        else:
            return checked(left, right, **options)
        if key not in models:
            models[key] = (_short_cut(function, left, operand), checked(left, right, **options))
        short_cut, model = models[key]
        if short_cut is None:
            return checked(left, right, **options)
        result = object.__new__(tl.tensor)
        handle = object.__new__(TensorHandle)
        handle.data, handle.dtype = short_cut(left.handle.data, value), model.handle.dtype
        handle.attr = {}
        vars(result).update(vars(model), handle=handle)
        return result

    operate.__wrapped__ = checked  # type: ignore[attr-defined]
    return operate


def _short_cut(function: np.ufunc, left: tl.tensor, right: tl.tensor | int) -> Any:
    """The numpy function for these operands, or None if numpy would promote them differently."""
    kinds = {each.dtype.name for each in (left, right) if not isinstance(each, int)}
    if left.dtype.is_ptr() and function is np.add and kinds - {left.dtype.name} <= _SIGNED:
        width = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointer, offset: pointer + (width * np.int64(offset)).astype(np.uint64)
    is_logic = function in (np.bitwise_and, np.bitwise_or) and type(right) is not int
    return (
        function
        if kinds <= _SIGNED or kinds == {"fp32"} or (kinds == {"int1"} and is_logic)
        else None
    )
