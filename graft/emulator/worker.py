"""vLLM's GPU worker runs on the CPU, with its stock model runner."""

# vLLM's own stand-ins for streams, events and pinned memory must precede its GPU modules.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import gc
import importlib
from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from graft.emulator import attention, events, interpreter, operators


class EmulatedWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        interpreter.install()
        events.install()
        operators.install()
        attention.install()
        for name, is_needed in self._stand_ins().items():
            if is_needed:
                importlib.import_module(f"graft.emulator.{name}").install()
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()
        # vLLM collects garbage around each model that it loads, which would search all its modules.
        gc.freeze()

    def _stand_ins(self) -> dict[str, bool]:
        """These modules import much of vLLM, so each is installed only where it is needed."""
        spec, models = self.speculative_config, [self.model_config]
        models += [spec.draft_model_config] if spec and spec.method == "draft_model" else []
        text = self.model_config.hf_text_config
        return {
            "offloading": self.vllm_config.kv_transfer_config is not None,
            "recurrence": any(each.is_hybrid or each.is_attention_free for each in models),
            "latent": any(each.use_mla for each in models),
            "indexer": hasattr(text, "index_topk"),
            "glm": text.model_type == "glm5_next_text",
            "kimi": text.model_type == "kimi_linear",
        }

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
