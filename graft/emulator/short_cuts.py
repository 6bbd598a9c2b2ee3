"""An operation of Triton's interpreter can go straight to numpy, from its second call on.

The interpreter checks, converts and broadcasts the operands anew each time, at ten times the cost
of the work itself. Here it does so once for each combination of operand types. That result then
serves as the model for the type and shape of later ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

# Takes the operands' arrays, or their plain values, and gives the result's array.
ShortCut = Callable[..., Any]
# Takes the interpreter's result and the operands. Gives None where it knows no short cut.
Plan = Callable[..., ShortCut | None]

# Whose values numpy converts as Triton does.
PLAIN = {
    name: np.dtype(name.replace("fp", "float"))
    for name in ("int32", "int64", "uint32", "uint64", "fp32", "fp64")
}


def with_short_cut(checked: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    models: dict[Any, Any] = {}

    def operate(*operands: Any, **options: Any) -> Any:
        kinds: list[object] = [*options]
        values = []
        for each in (*operands, *options.values()) if options else operands:
            kind = type(each)
            if kind is tl.constexpr:
                kind = type(each := each.value)
            if kind is tl.tensor:
                kinds.append(each.type.name)
                values.append(each.handle.data)
            else:
                # The range of an integer decides its type, and whether it is allowed at all.
                kinds.append((each >> 31 if kind is int else kind is float or repr(each), kind))
                values.append(each)
        if (known := models.get(key := tuple(kinds))) is None:
            result = checked(*operands, **options)
            if type(result) is tl.tensor and result.dtype == tl.int1:
                result.handle.dtype = tl.int1  # and not that of the numbers that were compared
            if key not in models:
                models[key] = _model(result, plan(result, *operands, **options))
            return result
        short_cut, fields, dtype = known
        count = len(operands)
        data = (
            short_cut(*values[:count], **dict(zip(options, values[count:], strict=True)))
            if options
            else short_cut(*values)
        )
        if fields is None:
            return None
        result, handle = object.__new__(tl.tensor), object.__new__(TensorHandle)
        handle.data, handle.dtype, handle.attr = data, dtype, {}
        vars(result).update(fields, handle=handle)
        return result

    operate.__wrapped__ = checked  # type: ignore[attr-defined]
    return operate


def _model(result: Any, short_cut: ShortCut | None) -> Any:
    if short_cut is None:
        return None
    if result.handle is None:  # of a store
        return short_cut, None, None
    return short_cut, dict(vars(result)), result.handle.dtype


def kind_of(operand: Any) -> str:
    """A tensor's kind is its dtype's name. A number's is int, float, or wide if over 32 bits."""
    operand = operand.value if type(operand) is tl.constexpr else operand
    if type(operand) is tl.tensor:
        return operand.dtype.name
    if type(operand) is int and not -(2**31) <= operand < 2**32:
        return "wide"
    return type(operand).__name__


def converted(value: Any, dtype: np.dtype) -> np.ndarray:
    return (
        value.astype(dtype, copy=False)
        if type(value) is np.ndarray
        else np.array(value).astype(dtype)
    )
