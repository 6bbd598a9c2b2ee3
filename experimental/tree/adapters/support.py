"""Models and settings that a tree cannot serve exactly are refused at boot."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.config.engram import model_has_engram_layers
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.interfaces import supports_realtime
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.logits_processor.loader import LOGITSPROCS_GROUP

from graft.engine.graph_limits import ranks_step_together
from graft.engine.limits import bypasses
from graft.errors import GraftError, refuse_any

from ..candidates.lookup import MAX_VOCABULARY
from .config import why_no_adapter
from .connectors import has_connector, saves_by_layer
from .layers import ONE_PATH, OR_ONE_PATH, check_layer
from .layers.attention.formats import KV_DTYPES, RARE_KV_DTYPES, is_before
from .layers.recurrent import config as recurrent

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Conditions = dict[str, object]  # a true value marks one that holds

_CHAIN = "Leave out --tree to get a chain."
_WITHOUT = "Serve without that, or leave out --tree to get a chain."
_GEMMAS = ("gemma3", "gemma4", "gemma4_unified")
_SPARSE = (  # others compress or mix their tokens
    "DeepseekV32ForCausalLM",
    "Glm5NextForCausalLM",
    "Glm5NextForConditionalGeneration",
    "GlmMoeDsaForCausalLM",
)
# These add only a monokernel to the hybrids' state. Their modules are slow to import.
_HYBRID_STATES = ("Glm5NextModelState", "KimiK3ModelState")


def check_config(config: VllmConfig, is_path: bool) -> None:
    """The configuration is checked before the weights load.

    What no flag can mend comes first, so that a remedy does not lead to it.
    """
    spec, model, parallel = config.speculative_config, config.model_config, config.parallel_config
    families = {
        "a vocabulary of over a million tokens": model.get_vocab_size() > MAX_VOCABULARY,
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "GPUs before Ampere (sm_80)": is_before(80),
    }
    _refuse(families, _CHAIN)
    if not is_path:
        _refuse(model_needs_path(config), ONE_PATH)
    if spec is None:
        raise GraftError(
            "--tree needs a drafter, except for best-first or a path with tuned scores. Give "
            "--drafter, or a speculative config."
        )
    _refuse(
        bypasses(config)
        | {
            "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
            "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
            "use_non_causal": config.attention_config.use_non_causal,
            # A node's sums are taken in another order than those of a token on its own.
            "VLLM_BATCH_INVARIANT=1": envs.VLLM_BATCH_INVARIANT,
            "watermarking": config.watermark_config is not None,
            "--enable-trace-replay": model.enable_trace_replay,
            "enable_adaptive_verification": spec.enable_adaptive_verification,
            "use_local_argmax_reduction": spec.use_local_argmax_reduction,
            "prefill_context_kv_only": spec.prefill_context_kv_only,
            f"{spec.method}, which drafts nothing": (
                not spec.speculator_config.proposes_draft_tokens
            ),
            # A graph that is captured without a run before it would compile the tree's kernels.
            "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME=1": envs.VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME,
            f"draft_sample_method={spec.draft_sample_method}": spec.draft_sample_method != "greedy",
            f"rejection_sample_method={spec.rejection_sample_method}": (
                spec.rejection_sample_method != "standard"
            ),
        }
    )
    if parallel.pipeline_parallel_size > 1 and config.scheduler_config.async_scheduling is False:
        raise GraftError(
            "Without async scheduling, vLLM crashes on any drafts in a pipeline. Leave out "
            "--no-async-scheduling, or --pipeline-parallel-size."
        )
    if not is_path:
        _refuse(drafter_needs_path(config), f"Use a DFlash, EAGLE or MTP drafter, {OR_ONE_PATH}")
        for conditions, remedy in options_need_path(config):
            _refuse(conditions, f"{remedy}, {OR_ONE_PATH}")


def model_needs_path(config: VllmConfig) -> Conditions:
    """No flag lets such a model run a tree with side branches."""
    model = config.model_config
    is_sparse = getattr(model.hf_text_config, "index_topk", None)
    return {
        f"the sparse attention of {model.architecture}": (
            is_sparse and model.architecture not in _SPARSE
        ),
        "a model with Engram layers": model_has_engram_layers(model),
        "reference sliding windows": model.rswa_window is not None,
    }


def drafter_needs_path(config: VllmConfig) -> Conditions:
    reason = config.speculative_config and why_no_adapter(config.speculative_config)
    return {reason: True} if reason else {}


def options_need_path(config: VllmConfig) -> list[tuple[Conditions, str]]:
    """These choices rule side branches out. Each group has the way to do without it."""
    model, cache = config.model_config, config.cache_config
    is_other = model.is_mm_prefix_lm and model.hf_config.model_type not in _GEMMAS
    images = {"bidirectional attention over images, other than Gemma-3's and Gemma-4's": is_other}
    is_recurrent = recurrent.is_recurrent(model)
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    has_transfers = config.kv_transfer_config or cache.kv_offloading_size is not None
    options = {
        # An earlier stage commits late, when other steps have used its buffers.
        "--pipeline-parallel-size on a hybrid": has_stages and is_recurrent,
        "--pipeline-parallel-size with a KV connector": has_stages and has_transfers,
        "--pipeline-parallel-size with a MoE's data parallelism": (
            has_stages and ranks_step_together(config)
        ),
        # These read a request's rows as a chain.
        "--logits-processors": model.logits_processors,
        "logits processor plugins": entry_points(group=LOGITSPROCS_GROUP),
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        "a KV connector that saves layer by layer (--kv-transfer-config)": saves_by_layer(config),
        "a KV connector on a hybrid": is_recurrent and has_connector(config),
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        # Fused, attention would have to write its output in the next layer's 8-bit scale.
        "fuse_attn_quant": config.compilation_config.pass_config.fuse_attn_quant,
        **(recurrent.conflicts(config) if is_recurrent else {}),
    }
    dtype, others = cache.cache_dtype, ("fp8_ds_mla",) if model.use_mla else RARE_KV_DTYPES
    formats: Conditions = {f"a KV cache in {dtype}": dtype not in KV_DTYPES + others}
    # The type may come from the checkpoint, so leaving the flag out is no remedy.
    own = str(model.dtype).removeprefix("torch.")
    return [
        (images, "Give --language-model-only"),
        (options, "Serve without that"),
        (formats, f"Give --kv-cache-dtype {own if own in KV_DTYPES else 'auto'}"),
    ]


def check_model(config: VllmConfig, model: nn.Module) -> None:
    """Each of the target's layers is refused or prepared for trees. It has no weights yet."""
    for name, layer in model.named_modules():
        if isinstance(layer, AttentionLayerBase):
            check_layer(name, layer).prepare(layer, config)
    state = resolve_model_state_cls(config, model)
    is_foreign = state not in (DefaultModelState, MambaHybridModelState)
    is_foreign &= state.__name__ not in _HYBRID_STATES
    _refuse({f"a model with a state of its own, {state.__name__}": is_foreign}, ONE_PATH)


def check_runner(runner: GPUModelRunner) -> None:
    """Some conflicts show only once the model runner has loaded."""
    check_context(runner.vllm_config)  # --max-model-len auto has its value only now
    # Only now has vLLM given up that mode for the backends that lack it.
    is_shared = runner.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
    if is_shared and (cause := why_not_shared(runner)):
        _refuse({f"cudagraph_mode=FULL on {cause}": True})


def why_not_shared(runner: GPUModelRunner) -> str | None:
    """The result is the kind of server, if its prefills cannot share a graph with trees."""
    model = runner.model_config
    is_fp8 = runner.cache_config.cache_dtype.startswith("fp8")
    kinds = {
        "a realtime model": supports_realtime(runner.model),  # which has audio in every step
        "sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "a server with a KV connector": has_connector(runner.vllm_config),
        "KDA layers": recurrent.has_kda(model),
        # vLLM's prefill attends to its own rows as they were before the cache rounded them.
        "MLA with an fp8 cache": model.use_mla and is_fp8,
    }
    return next((name for name, is_so in kinds.items() if is_so), None)


def check_context(config: VllmConfig) -> None:
    """On a GPU, vLLM's warm-up would read past the block table of a context that is too short."""
    needed = warm_up_len(config)
    if current_platform.is_cuda() and needed > config.model_config.max_model_len:
        raise GraftError(
            f"Trees of {config.num_speculative_tokens} nodes need a context of {needed} tokens. "
            "Raise --max-model-len, or lower --nodes or --max-nodes."
        )


def warm_up_len(config: VllmConfig) -> int:
    """The longest request of vLLM's warm-up has this many tokens, whatever the context's length.

    Mirrors vllm.v1.worker.gpu.warmup._warmup_kernels
    """
    nodes, limits = config.num_speculative_tokens, config.scheduler_config
    first_step = nodes + 2 + config.speculative_config.max_num_new_slots_for_drafting
    is_alone = min(limits.max_num_seqs, limits.max_num_batched_tokens // first_step) < 2
    return 2 * nodes + 4 if is_alone else 4 * nodes + 7


def _refuse(conditions: dict[str, object], remedy: str = _WITHOUT) -> None:
    refuse_any(conditions, f"Trees do not work with {{}}. {remedy}")
