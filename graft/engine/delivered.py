"""vLLM's counts of accepted drafts are corrected for a step that ran past its request's end."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
    from vllm.v1.spec_decode.metrics import SpecDecodingStats


def recount(
    step: SpecDecodingStats | None, request: RequestSpecDecodeMetrics | None, old: int, new: int
) -> None:
    """One request's step was counted with `old` accepted drafts, and should have had `new`."""
    if step is not None:
        step.num_accepted_tokens -= old - new
        for position in range(new, old):
            step.num_accepted_tokens_per_pos[position] -= 1
    if request is not None:
        request.histogram[old] -= 1
        request.histogram[new] += 1
        if request.per_step_accepted:
            request.per_step_accepted[-1] = new
