"""`stable_topk` checks its arguments here, and picks its kernel."""

import torch
import triton
from torch import Tensor

from graft.errors import GraftError
from graft.topk import MAX_COLUMNS, MAX_K, portable

_SCORE_DTYPES = (torch.float32, torch.bfloat16)
_ID_DTYPES = (torch.int32, torch.int64)


def check_and_select(scores: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor) -> None:
    _check("scores", scores, 2, _SCORE_DTYPES, scores)
    _check("out", out, 2, _ID_DTYPES, scores)
    for name, bounds in (("starts", starts), ("ends", ends)):
        if bounds is not None:
            _check(name, bounds, 1, _ID_DTYPES, scores)
    if out.shape[1] > MAX_K:
        raise GraftError(f"k is {out.shape[1]}, and the limit is {MAX_K}.")
    if scores.shape[1] > MAX_COLUMNS:
        raise GraftError(f"scores has {scores.shape[1]} columns, and the limit is {MAX_COLUMNS}.")
    if not (scores.is_cuda or triton.knobs.runtime.interpret):
        raise GraftError("CPU tensors need TRITON_INTERPRET=1, set before Triton is imported.")
    if out.numel() == 0:
        return

    if scores.stride(1) != 1:
        scores = scores.contiguous()
    arguments = (scores, None if starts is None else _as_int32(starts), _as_int32(ends), out)
    with torch.cuda.device_of(scores):
        if scores.is_cuda and torch.version.cuda and torch.cuda.get_device_capability() >= (9, 0):
            from graft.topk import hopper  # needs the CUDA bindings

            hopper.select(*arguments)
        else:
            portable.select(*arguments)


def _check(name: str, tensor: Tensor, dims: int, dtypes: tuple, scores: Tensor) -> None:
    if tensor.dim() != dims or len(tensor) != len(scores):
        expected = "[rows]" if dims == 1 else "[rows, columns]"
        raise GraftError(
            f"{name} must be {expected}, with the rows of scores {list(scores.shape)}, and is "
            f"{list(tensor.shape)}."
        )
    if tensor.dtype not in dtypes:
        raise GraftError(f"{name} must be {dtypes[0]} or {dtypes[1]}, not {tensor.dtype}.")
    if tensor.device != scores.device:
        raise GraftError(f"{name} is on {tensor.device}, and scores on {scores.device}.")


def _as_int32(bounds: Tensor) -> Tensor:
    if bounds.dtype == torch.int64:
        bounds = bounds.clamp(0, MAX_COLUMNS).int()
    return bounds.contiguous()
