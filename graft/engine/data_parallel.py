"""The schedulers of a MoE's data-parallel ranks exchange a few numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.distributed.utils import cpu_all_reduce_
from vllm.v1.engine.core import DPEngineCoreProc

from graft.engine.state import RunnerState

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def gather(core: DPEngineCoreProc, numbers: list[int]) -> list[list[int]]:
    group, timeout = core.dp_group, core.vllm_config.parallel_config.cpu_distributed_timeout
    by_rank = torch.zeros(group.size(), len(numbers), dtype=torch.int64, device="cpu")
    by_rank[group.rank()] = by_rank.new_tensor(numbers)
    cpu_all_reduce_(by_rank, group, timeout)
    return by_rank.tolist()


def set_idle_rows(worker: Worker, rows: int) -> None:
    RunnerState.of(worker.model_runner).idle_rows = rows
