"""Make this process one rank of a server, with no other rank behind it and no socket.

Layers then take the shapes, and get the kernels, that they would on that rank. Collectives do
nothing, so vLLM takes the other ranks for distant ones, and allocates no symmetric memory.

Uses vllm.config.vllm.VllmConfig
Uses vllm.config.parallel.ParallelConfig
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock


class Communicator:
    """This device communicator has none of the optional fused collectives."""

    def __init__(self, cpu_group: Any, **others: Any) -> None:
        self.all2all_manager = SimpleNamespace(world_size=cpu_group.size(), rank=cpu_group.rank())

    def __getattr__(self, name: str) -> None:
        return None

    def destroy(self) -> None: ...


@contextmanager
def first_of_stage(config: Any, stage: int) -> Iterator[None]:
    """Give vLLM the process groups of this pipeline stage's first rank, until the block ends."""
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.platforms import current_platform

    config = copy.copy(config)
    config.parallel_config = parallel = copy.copy(config.parallel_config)
    parallel.enable_elastic_ep = False  # Its groups would connect to a store.
    size, new_group = parallel.world_size_across_dp, dist.new_group
    rank = stage * parallel.world_size // parallel.pipeline_parallel_size
    dist.init_process_group("fake", rank=rank, world_size=size)
    with (
        mock.patch.object(dist, "new_group", lambda ranks=None, **options: new_group(ranks)),
        mock.patch.object(MessageQueue, "create_from_process_group", return_value=None),
        mock.patch.object(
            type(current_platform),
            "get_device_communicator_cls",
            return_value=f"{__name__}.Communicator",
        ),
    ):
        try:
            parallel_state._WORLD = parallel_state.init_world_group([*range(size)], 0, "fake")
            parallel_state._NODE_COUNT = parallel.nnodes
            with set_current_vllm_config(config):
                parallel_state.initialize_model_parallel(
                    parallel.tensor_parallel_size,
                    parallel.pipeline_parallel_size,
                    parallel.prefill_context_parallel_size,
                    parallel.decode_context_parallel_size,
                )
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
