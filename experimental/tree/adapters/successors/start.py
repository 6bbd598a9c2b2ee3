"""A server gets its table of successors as it starts: the user's, a cached one or a new one.

Uses vllm.v1.worker.gpu_worker.Worker
Uses vllm.v1.worker.gpu.model_runner.GPUModelRunner
"""

import hashlib
import json
import logging
import time
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import ModelConfig
from vllm.v1.engine.core import EngineCore

from graft.engine.state import SchedulerState
from graft.errors import GraftError

from ...builders.tuned import TunedBuilder
from ...successors.counting import count
from ...successors.table import Table, load, save
from ...successors.topics import built_in_prompts
from ..runner import TreeRunner
from .writer import Writer, vocabulary_of

logger = logging.getLogger("vllm.graft.successors")

SECONDS, TOKENS = 30, 400_000  # the model writes until it reaches either


def give_table(core: EngineCore, choice: str) -> None:
    vocabulary = vocabulary_of(core.vllm_config.model_config)
    if choice.lower() == "auto":
        table = _cached(core, vocabulary)
    else:
        table = load(Path(choice).expanduser(), vocabulary)
    core.collective_rpc(_share, args=(table,))
    logger.info("graft: the table of successors knows %d runs of tokens.", len(table.runs))


def _share(worker: Any, table: Table) -> None:
    if worker.model_runner.is_last_pp_rank:
        builder = TreeRunner.of(worker.model_runner).step.builder
        assert isinstance(builder, TunedBuilder) and builder.successors
        builder.successors.share(table)


def _cached(core: EngineCore, vocabulary: str) -> Table:
    name = _identity(core.vllm_config.model_config, core.vllm_config.load_config.load_format)
    path = Path(envs.VLLM_CACHE_ROOT, "graft", "successors", f"{name}.safetensors")
    try:
        return load(path, vocabulary)
    except GraftError as error:
        reason = f"{error} " if path.exists() else ""
        logger.info("graft: %sThe model writes a table of successors for %d s.", reason, SECONDS)
    table = _write(core)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save(table, path, vocabulary)
    except OSError as error:
        logger.warning("graft: the table will be made again at the next start: %s", error)
    return table


def _write(core: EngineCore) -> Table:
    writer, state = Writer(core), SchedulerState.of(core.scheduler)
    state.is_starting, written, deadline = True, 0, time.monotonic() + SECONDS
    for tokens in writer.write(built_in_prompts()):
        written += tokens
        if written >= TOKENS or (written and time.monotonic() > deadline):
            break
    writer.finish()
    state.is_starting = False
    return count(writer.writings())


def _identity(model: ModelConfig, load_format: str) -> str:
    """Weights are known by their commit on the hub, and in a folder by their sizes and dates."""
    source = Path(model.model)
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    facts = [
        model.model_weights or model.model,
        model.revision,
        load_format == "dummy",
        getattr(model.hf_config, "_commit_hash", None),
        model.hf_config.to_json_string(),
        [
            (each.name, each.stat().st_size, each.stat().st_mtime)
            for each in files
            if each.is_file()
        ],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
