"""A loader that builds the model in its own way is checked like the default one, and works.

vLLM's ipc_cache, model_share, tensorizer and modelexpress loaders are of that kind.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import transformers
from vllm.preload import protocol

from graft.errors import GraftError
from tests.engines import NEAR_TIE, engine, first_difference_gaps, greedy
from tests.models import SHAPE
from tests.servers import wait_until
from tests.tree.unchanged import BEST_FIRST, PROMPTS, run_unchanged


@pytest.mark.emulated
def test_trees_run_on_a_hybrid_that_skipped_the_usual_loader(models):
    run_unchanged(models.lfm2, None, BEST_FIRST, 24, load_format="graft_own_way")


@pytest.mark.emulated
def test_with_no_drafter_the_daemons_loader_still_takes_the_model_for_the_target(models):
    with engine(models.dense, settings=BEST_FIRST) as tree:
        config = tree.llm.llm_engine.model_executor.driver_worker.vllm_config
    assert config.speculative_config.custom_method == "graft_tree_lookup"
    with mock.patch.object(protocol, "check_ipc_platform_support"):
        protocol.check_weight_cache_loader_support(config, config.model_config, is_draft=False)


@pytest.mark.emulated
def test_what_trees_cannot_run_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=SHAPE["vocab_size"], hidden_size=64, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "load_format": "graft_own_way"}
    start = engine(str(tmp_path), settings=BEST_FIRST, **options)
    with pytest.raises(GraftError, match="ALiBi"), start:
        pass


@pytest.mark.gpu
def test_trees_run_on_a_hybrid_whose_weights_vllms_daemon_holds(models):
    target, params = models.qwen3_5_with_mtp, greedy(24, logprobs=10)
    # pytest's own folders have too long a path for a socket.
    with tempfile.TemporaryDirectory() as folder, daemon(target, Path(folder)):
        cached = {"socket_dir": folder, "fallback": False}
        options = {"load_format": "ipc_cache", "model_loader_extra_config": cached}
        with engine(target, enforce_eager=True, **options) as plain:
            reference = plain.generate(PROMPTS, params)
        with engine(target, settings=BEST_FIRST, **options) as tree:
            run = tree.generate(PROMPTS, params)
    assert all(gap <= NEAR_TIE for gap in first_difference_gaps(run, reference))
    assert run.counts["tree_steps"] > 0


@contextlib.contextmanager
def daemon(model, folder):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "preload", "--model", model]
    command += ["--dtype", "bfloat16", "--weight-cache-socket-dir", str(folder)]
    with (log := folder / "daemon.log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(lambda: "daemon READY" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield
    finally:
        process.terminate()
        process.wait()
