"""A MoE's data-parallel ranks exchange tokens on the CPU, over gloo."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class EmulatedCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = manager = AgRsAll2AllManager(self.cpu_group)
            self.dispatch, self.combine = manager.dispatch, manager.combine
            self.dispatch_router_logits = manager.dispatch_router_logits

    def all_gatherv(self, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        ranks: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(ranks, [*map(torch.clone, tensors)], self.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]

    def reduce_scatterv(self, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]
