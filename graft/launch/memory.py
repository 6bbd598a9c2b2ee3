"""Work out whether a GPU holds its share of the weights, and the KV cache of one full request.

Mirrors vllm.v1.core.kv_cache_planning.plan_kv_cache
Uses vllm.config.VllmConfig
Uses vllm.v1.kv_cache_interface.KVCacheGroup
"""

from typing import Any, NamedTuple

from graft.launch.stages import Stage

GIB = 2**30
_RESERVE = 2 * GIB  # for activations and CUDA graphs, which only a real run can measure


class Weights(NamedTuple):
    """This is the `weights` field of the JSON, which docs/reference/check.md explains."""

    gib: float
    gpus: int
    gib_a_gpu: float
    usable_gib_a_gpu: float
    fits: bool
    gpus_needed: int | None


class KvCache(NamedTuple):
    """This is the `kv_cache` field of the JSON, which docs/reference/check.md explains."""

    max_model_len: int
    gib_a_gpu: float
    free_gib_a_gpu: float
    longest: int
    shortens: bool
    fits: bool


def weigh(config: Any, stages: list[Stage]) -> Weights:
    parallel = config.parallel_config
    gpus = parallel.world_size_across_dp
    total = sum(stage.weight_bytes for stage in stages) * gpus / len(stages)
    largest = max(stage.weight_bytes for stage in stages)
    room = _usable(config) - _RESERVE + _offloaded(config)
    return Weights(
        gib=round(total / GIB, 2),
        gpus=gpus,
        gib_a_gpu=round(largest / GIB, 2),
        usable_gib_a_gpu=round(_usable(config) / GIB, 1),
        fits=largest <= room,
        gpus_needed=next((n for n in (2**i for i in range(11)) if total / n <= room), None),
    )


def size_kv_cache(config: Any, stages: list[Stage]) -> KvCache:
    """Size the KV cache of the pipeline stage that has the least memory to spare."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

    caches = [stage.caches for stage in stages]
    with set_current_vllm_config(config):
        layers = [layer for each in caches for layer in each.values()]
        resolve_kv_cache_layout(config, [stage.layouts for stage in stages], layers)
        groups = get_global_kv_cache_groups(config, caches)
        sized = [_size_stage(config, stage, groups) for stage in stages]
    return min(sized, key=lambda each: (each.longest, each.free_gib_a_gpu - each.gib_a_gpu))


def _size_stage(config: Any, stage: Stage, all_groups: list[Any]) -> KvCache:
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

    cache, model = config.cache_config, config.model_config
    groups = [group.for_layers(stage.caches) for group in all_groups]
    plan = (get_kv_cache_config_builder(config), config, groups)
    block = planning._pool_bytes_per_block_from_builder(*plan) if stage.caches else 0
    free = max(_usable(config) - _RESERVE - max(stage.weight_bytes - _offloaded(config), 0), 0)
    fixed = (cache.num_gpu_blocks_override or 0) * block or cache.kv_cache_memory_bytes or 0
    # vLLM holds one block back, as the null block.
    needed = planning._max_memory_usage_bytes_from_groups(*plan) + block
    longest = planning._estimate_max_model_len_from_groups(*plan, (fixed or free) - block)
    if fixed > free:  # vLLM allocates that much, whatever the context
        needed, longest = fixed, 0
    elif fixed:
        free = fixed
    shortens = model.original_max_model_len == -1 and 0 < longest < model.max_model_len
    return KvCache(
        max_model_len=model.max_model_len,
        gib_a_gpu=round(needed / GIB, 2),
        free_gib_a_gpu=round(free / GIB, 2),
        longest=longest,
        shortens=shortens,
        fits=shortens or longest == model.max_model_len,
    )


def _usable(config: Any) -> int:
    from vllm.platforms import current_platform

    cache = config.cache_config
    # A cache of a given size is not held to --gpu-memory-utilization.
    share = 1 if cache.kv_cache_memory_bytes else cache.resolved_gpu_memory_utilization
    return int(current_platform.get_device_total_memory() * share)


def _offloaded(config: Any) -> int:
    return int(config.offload_config.uva.cpu_offload_gb * GIB)
