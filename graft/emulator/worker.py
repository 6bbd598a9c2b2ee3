"""vLLM's GPU worker runs on the CPU, with its stock model runner."""

# vLLM's own stand-ins for streams, events and pinned memory must precede its GPU modules.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import gc
from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from graft.emulator import attention, interpreter, operators


class EmulatedWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        interpreter.install()
        operators.install()
        attention.install()
        if self.vllm_config.kv_transfer_config is not None:
            from graft.emulator import offloading  # which few engines need

            offloading.install()
        spec, models = self.speculative_config, [self.model_config]
        models += [spec.draft_model_config] if spec and spec.method == "draft_model" else []
        if any(each.is_hybrid or each.is_attention_free for each in models):
            from graft.emulator import recurrence

            recurrence.install()
        if any(each.use_mla for each in models):
            from graft.emulator import latent

            latent.install()
        if hasattr(self.model_config.hf_text_config, "index_topk"):
            from graft.emulator import indexer

            indexer.install()
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()
        # vLLM collects garbage around each model that it loads, which would search all its modules.
        gc.freeze()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
