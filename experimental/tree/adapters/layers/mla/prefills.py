"""In a shared graph, MLA attends to a prefill's latents as it does to a decode's.

vLLM expands the latents to keys and values instead, which takes a third of the products for each
pair of a row and a key. So a large prefill is better off in vLLM's pieces.
"""

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ...media import computed_tokens

# Pairs of a query head and a key. On an H100 they take 0.2 ms a layer, which is well under the time
# of that layer's launches from Python.
_MOST_PAIRS = 1 << 26


def are_fast(runner: GPUModelRunner) -> bool:
    """Only FlashAttention 3 is known to take a prefill's latents sooner than Python launches."""
    names = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    return "FLASH_ATTN_MLA" in names


def is_too_large(step: SchedulerOutput, config: VllmConfig) -> bool:
    computed, rows = computed_tokens(step), step.num_scheduled_tokens
    prefills = (name for name in rows.keys() - step.scheduled_spec_decode_tokens if rows[name] > 1)
    pairs = sum(rows[name] * (computed[name] + rows[name] // 2) for name in prefills)
    return pairs * config.model_config.get_num_attention_heads(config.parallel_config) > _MOST_PAIRS
