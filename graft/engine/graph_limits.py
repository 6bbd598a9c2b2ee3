"""Unless the user has set limits, these say how large a step can be and still get a CUDA graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.graft.graphs")

# vLLM's own default of 512 leaves 63 nodes with no graph from 9 requests on, and 15 drafts from 33.
GRAPH_TOKENS, _REQUESTS = 2048, 512
# A 24 GB card has no memory to spare for those beside an 8B model.
_SMALL_GPU_BYTES, _SMALL_GPU_TOKENS, _SMALL_GPU_REQUESTS = 30 << 30, 256, 32


def limit_graphs(config: VllmConfig, rows: int, saves_memory: bool) -> None:
    """A request that decodes has at least so many `rows`."""
    graphs = config.compilation_config
    if _is_any_given(graphs.max_cudagraph_capture_size, graphs.cudagraph_capture_sizes):
        return
    is_small = saves_memory and graphs.max_decode_cudagraph_capture_tokens is None
    tokens = _SMALL_GPU_TOKENS if is_small else GRAPH_TOKENS
    is_given = _is_any_given(
        graphs.max_prefill_cudagraph_capture_tokens, graphs.prefill_cudagraph_capture_token_sizes
    )
    if not (is_given or ranks_step_together(config)):
        default = current_platform.get_cudagraph_capture_defaults(config).max_prefill_tokens
        most = tokens if is_small else max(tokens, default or 0)
        graphs.max_prefill_cudagraph_capture_tokens = most
    if _is_any_given(
        graphs.max_decode_cudagraph_capture_requests, graphs.decode_cudagraph_capture_request_sizes
    ):
        return
    requests = _SMALL_GPU_REQUESTS if is_small else _REQUESTS
    if is_small:
        graphs.max_decode_cudagraph_capture_tokens = tokens
        logger.info(
            "graft: to save memory, decode graphs end at %d requests or %d tokens.",
            requests,
            tokens,
        )
    graphs.max_decode_cudagraph_capture_requests = min(tokens // rows, requests)


def ranks_step_together(config: VllmConfig) -> bool:
    """A MoE's data-parallel ranks exchange tokens, in ways that limit what a graph can hold."""
    return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe


def _is_any_given(*values: object) -> bool:
    return any(value is not None for value in values)


def is_small_gpu(config: VllmConfig) -> bool:
    cache = config.cache_config
    if not current_platform.is_cuda():
        return False
    # vLLM ignores the share once it is given the KV cache's size.
    share = 1 if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization or 1
    return share * current_platform.get_device_total_memory() < _SMALL_GPU_BYTES
