"""Build the layers that a worker would hold, the drafter's included, without their weights.

Mirrors vllm.v1.worker.gpu.model_runner.GPUModelRunner.load_model
Uses vllm.config.VllmConfig
Uses vllm.model_executor.layers.attention.Attention
Uses vllm.model_executor.layers.fused_moe.RoutedExperts
Uses vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod
"""

from typing import Any, NamedTuple
from unittest import mock

from graft.launch import ranks, stand_in


class Stage(NamedTuple):
    """A stage describes what one GPU of a pipeline stage holds."""

    weight_bytes: int
    backends: dict[str, set[str]]  # the target's backends, by kind
    caches: dict[str, Any]  # vLLM's KVCacheLayerConfig, by layer
    layouts: list[str]  # the KV cache layouts that all its backends can read


def build_stages(config: Any) -> list[Stage]:
    """Build every pipeline stage. Call `stand_in.install` first."""
    stages = []
    for stage in range(config.parallel_config.pipeline_parallel_size):
        config.compilation_config.static_forward_context.clear()
        with ranks.first_of_stage(config, stage), stand_in.building(config):
            stages.append(_build(config))
    return stages


def _build(config: Any) -> Stage:
    from vllm.distributed import get_pp_group
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.model_executor import model_loader
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    current_platform.check_if_supports_dtype(config.model_config.dtype)
    loader = model_loader.DefaultModelLoader(config.load_config)
    loader.load_model = loader.create_model
    with mock.patch.object(model_loader, "get_model_loader", return_value=loader):
        models = [target := model_loader.get_model(vllm_config=config)]
        if config.speculative_config is not None and get_pp_group().is_last_rank:
            models += _drafters(config, target)
    current_platform.update_block_size_for_backend(config)
    weights = {id(each): each for model in models for each in model.parameters()}  # some are shared
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    return Stage(
        sum(each.numel() * each.element_size() for each in weights.values()),
        _backends(target),
        get_kv_cache_layer_configs(config),
        [layout.name for layout in layouts],
    )


def _drafters(config: Any, target: Any) -> list[Any]:
    """Load the draft model, if there is one, with vLLM's own speculator. That runs no kernel."""
    import torch
    from vllm.distributed.parallel_state import single_pp_stage
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    kinds: Any = type(config.speculative_config.speculator_config).__mro__
    name = next(kind for kind in kinds if kind.__module__.startswith("vllm.")).speculator_class
    if not (name and issubclass(stock := resolve_obj_by_qualname(name), DraftModelSpeculator)):
        return []
    speculator = stock(config, torch.device("meta"))
    with single_pp_stage():
        speculator.load_model(target)
    return [speculator.model]


def _backends(model: Any) -> dict[str, set[str]]:
    modules = list(model.modules())
    attention = {m.get_attn_backend().get_name() for m in modules if hasattr(m, "get_attn_backend")}
    methods = (each.quant_method for each in modules if hasattr(each, "quant_method"))
    experts = {each.experts_cls.__name__ for each in methods if getattr(each, "experts_cls", None)}
    return {"attention": attention, "moe": experts}
