"""Experiments learn that the requests of vLLM's warm-up have finished."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/warmup.py",
    anchor="""\
    if model_runner.speculator is not None:
        # Reset state for drafters that learn across requests.
""",
    where="before",
    insert="graft_hooks.end_warm_up(model_runner)",
)
