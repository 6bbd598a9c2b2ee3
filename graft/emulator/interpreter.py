"""Triton's interpreter is patched to run vLLM's kernels, and to run them faster."""

import ast
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from graft.emulator import arithmetic, functions


@functools.cache
def install() -> None:
    _patch_language_once()
    _remember_type_work()
    arithmetic.install()
    functions.install()
    _launch_in_place()
    interpreter.ASTTransformer.visit_For = _make_loop_index_a_tensor
    # The overflow check repeats each integer operation in 64 bits, and reports only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    libdevice.isnan = lambda value: value != value
    libdevice.log1p = _log1p
    tl.topk, tl.xor_sum = _topk, _xor_sum  # their own code runs element by element
    tl.reduce = functools.partial(_reduce, tl.reduce)
    np.seterr(all="ignore")  # masked lanes compute on anything


def _patch_language_once() -> None:
    """The interpreter swaps out all of triton.language on every call of a @jit function.

    That is most of its run time. Nothing is compiled in this process, so one swap can stay.
    """

    def sees_both_modules() -> None: ...

    # It finds the modules to swap among a function's globals.
    probe = types.FunctionType(sees_both_modules.__code__, {"tl": tl, "core": tl.core})
    interpreter._patch_lang(probe)
    nothing_to_restore = interpreter._LangPatchScope()

    interpreter._patch_lang = lambda function: nothing_to_restore


def _launch_in_place() -> None:
    """A launch copies every argument to the host and back. Here they are on the host already."""
    executor = interpreter.GridExecutor
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *arguments: None


def _remember_type_work() -> None:
    """Each operation derives its type and shape anew, which costs more than its arithmetic."""
    block_init, tensor_init = tl.block_type.__init__, tl.tensor.__init__
    numpy_dtype = interpreter._get_np_dtype
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, np.dtype] = {}

    def make_block(self: tl.block_type, element_ty: tl.dtype, shape: Sequence[int]) -> None:
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in blocks:
            block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def make_tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
        if type.name not in tensors:
            tensor_init(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def to_numpy(type: tl.dtype) -> np.dtype:
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = make_block, make_tensor
    interpreter._get_np_dtype = to_numpy


def _make_loop_index_a_tensor(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
    """Compiled kernels may call `index.to(...)`. The interpreter converts only what is assigned."""
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        index = ast.unparse(loop.target)
        assignment = ast.parse(f"{index} = {index}").body[0]
        for node in ast.walk(assignment):
            ast.copy_location(node, loop)
        loop.body.insert(0, assignment)
    return transformer.generic_visit(loop)


def _log1p(value: tl.tensor) -> tl.tensor:
    handle = interpreter.TensorHandle(np.log1p(value.handle.data), value.handle.dtype)
    return tl.tensor(handle, value.type)


def _topk(values: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return _like(values, np.sort(values.handle.data)[..., ::-1][..., : int(count)])


def _xor_sum(values: tl.tensor, axis: int) -> tl.tensor:
    return _like(values, np.bitwise_xor.reduce(values.handle.data, axis))


def _reduce(stock: Any, values: Any, axis: Any, combine_fn: Any, *args: Any, **kwargs: Any) -> Any:
    """The interpreter calls a function that it does not know for each element in turn.

    Mirrors vllm.v1.worker.gpu.spec_decode.acceptance_estimator._max_with_nan
    """
    if getattr(combine_fn.fn, "__name__", "") != "_max_with_nan":
        return stock(values, axis, combine_fn, *args, **kwargs)
    maxima = interpreter.ReduceOps(axis, combine_fn, keep_dims=False)
    return maxima.to_tensor(np.max(values.handle.data, axis), values.dtype)


def _like(values: tl.tensor, data: np.ndarray) -> tl.tensor:
    handle = interpreter.TensorHandle(data.copy(), values.handle.dtype)
    return tl.tensor(handle, tl.block_type(values.dtype, list(data.shape)))
