"""Starts sparse-attention models of real layer shapes on a GPU, with random weights."""

import contextlib
import os
from unittest import mock

from scripts.lib.shapes import write_config
from tests.engines import engine

_OPTIONS = {
    "language_model_only": True,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 1 << 30,
}
TRITON_MOE = {"moe_backend": "triton"}  # FlashInfer would download its kernels
# Warming up would compile the hyper-connections for every batch size, which takes minutes.
NO_WARM_UP = TRITON_MOE | {
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False}
}


@contextlib.contextmanager
def sparse_engine(folder, config, drafts=False, **arguments):
    """With `drafts`, the model's MTP head is the drafter."""
    model = write_config(folder, config)
    with (
        mock.patch.dict(os.environ, VLLM_DEEP_GEMM_WARMUP="skip"),
        engine(model, model if drafts else None, **_OPTIONS | arguments) as sparse,
    ):
        sparse.llm.collective_rpc("spread_weights")
        yield sparse
