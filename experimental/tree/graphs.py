"""How large a decode step may be and still get a CUDA graph, unless the user has said so."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import current_platform

from .shape import Shape

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.graft.tree")

# vLLM's own default of 512 would leave a 63-node tree without graphs from 9 requests on.
GRAPH_TOKENS, _REQUESTS = 2048, 512
# All those graphs take 3.7 GiB for an 8B model, which a 24 GB card does not have to spare.
_SMALL_GPU_BYTES, _SMALL_GPU_TOKENS, _SMALL_GPU_REQUESTS = 30 << 30, 256, 32


def limit_graphs(config: VllmConfig, shape: Shape) -> None:
    graphs = config.compilation_config
    chosen_by_user = (
        graphs.max_decode_cudagraph_capture_requests,
        graphs.decode_cudagraph_capture_request_sizes,
        graphs.max_cudagraph_capture_size,
        graphs.cudagraph_capture_sizes,
    )
    if any(value is not None for value in chosen_by_user):
        return
    tokens, requests = GRAPH_TOKENS, _REQUESTS
    if is_small_gpu(config) and graphs.max_decode_cudagraph_capture_tokens is None:
        tokens, requests = _SMALL_GPU_TOKENS, _SMALL_GPU_REQUESTS
        graphs.max_decode_cudagraph_capture_tokens = tokens
        logger.info(
            "graft: to save memory, decode graphs end at %d requests or %d tokens.",
            requests,
            tokens,
        )
    graphs.max_decode_cudagraph_capture_requests = min(tokens // (shape.sizes[0] + 1), requests)


def is_small_gpu(config: VllmConfig) -> bool:
    cache = config.cache_config
    if not current_platform.is_cuda():
        return False
    # vLLM ignores the share once it is given the KV cache's size.
    share = 1 if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization or 1
    return share * current_platform.get_device_total_memory() < _SMALL_GPU_BYTES
