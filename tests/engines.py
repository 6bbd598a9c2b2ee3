"""Starts the real, patched vLLM, and compares what engines generate."""

import contextlib
import json
import os
import random
from dataclasses import dataclass
from unittest import mock

import pytest
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_model_parallel
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from graft import emulator
from graft.cli import main
from graft.engine.state import RunnerState
from graft.experiments import StepHooks
from graft.launch.drafter import speculative_config
from graft.settings import variable
from tests.models import VOCABULARY

# Nats between two tokens' log-probabilities that rounding can undo. A bfloat16 logit between 8 and
# 16 moves in steps of 0.0625.
NEAR_TIE = 1e-4 if emulator.requested() else 0.13
NO_WEIGHTS = {"draft_load_config": {"load_format": "dummy"}}
DECODE_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
NGRAM = {
    "method": "ngram_gpu",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}


def thorough(*values):
    """A test's case that runs only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough)


@dataclass
class Run:
    outputs: list  # vLLM's CompletionOutput for each prompt
    counts: dict  # from the probe, and vLLM's spec_decode counters
    ranks: list  # the probe's counts on each rank

    @property
    def tokens(self):
        return [list(output.token_ids) for output in self.outputs]

    @property
    def tokens_per_step(self):
        return 1 + self.counts["accepted_tokens"] / self.counts["drafts"]

    @property
    def drafts_per_step(self):
        return self.counts["draft_tokens"] / self.counts["drafts"]

    @property
    def verified_per_step(self):
        return self.counts["verified_tokens"] / self.counts["drafts"]


class Engine:
    def __init__(self, llm):
        self.llm = llm
        llm.collective_rpc("start_probe")

    def generate(self, prompts, params, **options):
        before = self.counters()
        results = self.llm.generate(prompts, params, use_tqdm=False, **options)
        counts = {name: value - before.get(name, 0) for name, value in self.counters().items()}
        ranks = self.llm.collective_rpc("take_counts")
        return Run([result.outputs[0] for result in results], counts | ranks[0], ranks)

    def counters(self):
        metrics = self.llm.get_metrics() if self.llm.llm_engine.log_stats else []
        return {
            metric.name.removeprefix("vllm:").removeprefix("spec_decode_").removeprefix("num_"): (
                metric.value
            )
            for metric in metrics
            if hasattr(metric, "value")
        }


def with_settings(**settings):
    return mock.patch.dict(os.environ, {variable(name): str(v) for name, v in settings.items()})


@contextlib.contextmanager
def engine(model, drafter=None, depth=None, settings=None, speculation=None, **arguments):
    defaults = {
        "max_model_len": 512,
        "max_num_seqs": 12,
        "kv_cache_memory_bytes": 128 << 20,
        # A process has one set of metrics, which a reference engine must not take over.
        "disable_log_stats": drafter is None and not settings,
        "worker_extension_cls": "tests.probe.Probe",
    }
    if not emulator.requested():
        graphs = "FULL_DECODE_ONLY"
        if "tree" in (settings or {}):  # writing a table of successors would take 30 s
            graphs, settings = "FULL", {"successors": "off"} | settings
        defaults |= {
            "dtype": "bfloat16",
            "max_model_len": 768,  # vLLM's warm-up needs 515 tokens at 127 nodes
            "gpu_memory_utilization": 0.02,
            "compilation_config": {"mode": 0, "cudagraph_mode": graphs},
        }
    if drafter:
        chain = speculative_config(model, drafter, depth)
        defaults["speculative_config"] = chain | (speculation or {})
    # vLLM collects garbage a dozen times as it starts and stops, for longer than a short test runs.
    with with_settings(**settings or {}), mock.patch("gc.collect"):
        try:
            llm = LLM(model, **defaults | arguments)
        except Exception:
            destroy_model_parallel()  # or the next engine would inherit this one's groups
            raise
    try:
        yield Engine(llm)
    finally:
        with mock.patch.multiple("gc", collect=mock.DEFAULT, unfreeze=mock.DEFAULT):
            llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def engine_with(models, drafter, settings, depth=4, target=None, **arguments):
    """An engine for any of the models' drafters, by name."""
    has_weights = drafter in ("dflash", "standalone", None)
    path = drafter and getattr(models, drafter)
    target = target or (path if path and drafter.endswith("_mtp") else models.dense)
    speculation = {} if has_weights else NO_WEIGHTS
    if drafter in ("assistant", "gemma4_assistant"):
        speculation, has_weights = {"draft_load_config": {"load_format": "graft_random"}}, True
    with engine(target, path, depth, settings, speculation, **arguments) as new:
        if not has_weights:
            new.llm.collective_rpc("spread_drafter_weights")
        yield new


def core_of(started):
    """The engine must be in this process."""
    return started.llm.llm_engine.engine_core.engine_core


def runner_of(started):
    return core_of(started).model_executor.driver_worker.model_runner


def budget_of(started):
    from graft.experimental.tree.adapters.scheduler import Planner

    return Planner.of(core_of(started).scheduler).sizer.regimes.budget


def proposals(started, prompts, params):
    """The run, and each proposal's tokens by (prompt, tokens so far)."""
    runner, found = runner_of(started), {}

    class Recorder(StepHooks):
        def begin_step(self, scheduled):
            self.drafts = scheduled.num_spec_tokens_to_schedule and not scheduled.skip_drafts

        def after_draft(self, batch, num_sampled, drafts):
            states = runner.req_states
            with gpu_sync_allowed():
                for row, slot in enumerate(batch.idx_mapping.tolist() if self.drafts else []):
                    state = (int(states.prompt_len.np[slot]), int(states.total_len.gpu[slot]))
                    found[state] = drafts[row].tolist()
            return drafts

    state = RunnerState.of(runner)
    with mock.patch.object(state, "steps", [*state.steps, Recorder()]):
        return started.generate(prompts, params), found


def control(path, words):
    """Returns once the engine has taken the change."""
    assert main(["ctl", "--control", str(path), "--wait", "60", *words.split()]) == 0


def load_pair(pairs, name):
    """The target, its drafter, the prompts, and the reference results."""
    expected = json.loads((pairs / name / "expected.json").read_text())
    prompts = json.loads((pairs / "prompts.json").read_text())
    return str(pairs / name / "target"), str(pairs / name / "dflash"), prompts, expected


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [{"prompt_token_ids": generator.choices(range(VOCABULARY), k=n)} for n in lengths]


def greedy(tokens=20, **others):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **others)


def first_difference_gaps(run, reference):
    """For each output that differs: how far the reference ranked the other token below its own.

    The reference must have been generated greedily, with logprobs.
    """
    gaps = []
    for tokens, expected in zip(run.tokens, reference.outputs, strict=True):
        for token, own, logprobs in zip(tokens, expected.token_ids, expected.logprobs, strict=True):
            if token != own:
                assert token in logprobs, "the token is not among the reference's best"
                gaps.append(logprobs[own].logprob - logprobs[token].logprob)
                break
    return gaps


def assert_same_logprobs(run, reference):
    assert run.tokens == reference.tokens
    for output, expected in zip(run.outputs, reference.outputs, strict=True):
        for step, expected_step in zip(output.logprobs, expected.logprobs, strict=True):
            values = {token: entry.logprob for token, entry in step.items()}
            wanted = {token: entry.logprob for token, entry in expected_step.items()}
            assert values == pytest.approx(wanted, abs=1e-3)
