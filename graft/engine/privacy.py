"""The API server tells the scheduler whose answers may be kept for later requests.

Requests with no cache salt share what is kept. A user who could not have sent a salt has not
chosen that, so such a request is marked.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.request import Request

_MARK = "graft_private"


def mark_private(params: SamplingParams) -> None:
    params.extra_args = {**(params.extra_args or {}), _MARK: True}


def is_private(request: Request) -> bool:
    """Streamed input, as on /v1/realtime, bypasses the hook that marks, so it needs no mark."""
    is_marked = _MARK in (request.sampling_params.extra_args or {})
    return not request.cache_salt and (is_marked or request.streaming_queue is not None)
