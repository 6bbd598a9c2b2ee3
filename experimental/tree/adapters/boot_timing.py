"""At boot the workers time their CUDA graphs, and `--nodes auto` starts from those times.

Uses vllm.v1.worker.gpu_worker.Worker
Uses vllm.v1.worker.gpu.model_runner.GPUModelRunner
Uses vllm.v1.worker.gpu.async_utils.StepTimingCollector
Uses vllm.v1.worker.gpu.async_utils.StepTimingSample
"""

import logging
from typing import Any

from vllm.v1.engine.core import EngineCore

from ..sizing.profile import Profile
from .runner import TreeRunner
from .scheduler import Planner

logger = logging.getLogger("vllm.graft.tree")

_REPLAYS = 3  # of each graph. The fastest counts.


def time_graphs(core: EngineCore) -> None:
    sizer = Planner.of(core.scheduler).sizer
    if sizer is None or not sizer.graphs.decode:
        return
    sizes = [2**n for n in range(sizer.graphs.decode.bit_length())]
    target, drafter = core.collective_rpc(time_in_worker, args=(sizes,))[-1]
    if target:
        sizer.start_from(Profile.of(target, drafter))
        logger.info("graft: ms by rows: %s. The drafter's by requests: %s.", target, drafter)


def time_in_worker(worker: Any, sizes: list[int]) -> tuple[dict[int, float], dict[int, float]]:
    """The result is the target's ms by rows, and the drafter's by requests, in whole graphs."""
    runner = worker.model_runner
    if not runner.is_last_pp_rank:
        return {}, {}
    with TreeRunner.of(runner).timing(), runner.step_timing.collect() as samples:
        for rows in sizes * _REPLAYS:
            runner._dummy_run(rows, skip_eplb=True, randomize_inputs=True, num_active_loras=0)
    target: dict[int, float] = {}
    drafter: dict[int, float] = {}
    for each in samples:
        if each.full_cudagraph:
            _keep_least(target, each.num_target_tokens, each.forward_ms)
            _keep_least(drafter, each.num_reqs, each.drafter_ms)
    return target, drafter


def _keep_least(times: dict[int, float], size: int, ms: float) -> None:
    times[size] = round(min(ms, times.get(size, ms)), 3)
