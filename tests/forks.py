"""Starts processes as forks of one that has imported vLLM, which saves each of them 20 seconds."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "graft.emulator.worker",
        "vllm.entrypoints.cli.main",
        "vllm.entrypoints.cli.serve",
        "vllm.v1.worker.gpu.model_runner",
        "vllm.model_executor.models.qwen3_dflash",
        "vllm.model_executor.models.qwen3_moe",
        "graft.experimental.tree.interface.speculators",
        "tests.probe",
    ]
)
