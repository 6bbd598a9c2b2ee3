"""Patched vLLM calls these hooks. Each has the name of its script in patches/.

With no experiment on, none of them changes what vLLM computes.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from graft import experiments
from graft.engine import defaults, delivered, pairing, prefix_cache, privacy
from graft.engine.state import (
    CacheState,
    LayerState,
    ModelState,
    RunnerState,
    SamplerState,
    SchedulerState,
    SelectorState,
    SpeculatorState,
    StepState,
)
from graft.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    from fastapi import FastAPI
    from torch import Tensor, nn
    from vllm import SamplingParams
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import DPEngineCoreProc, EngineCore
    from vllm.v1.engine.output_processor import RequestOutputCollector
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.spec_decode.metrics import SpecDecodingStats
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator

Counts = dict[str, float]


def configure(config: VllmConfig) -> None:
    """The settings are read and stored in the configuration, which every rank receives."""
    # vLLM also builds empty configurations, and copies of the real one.
    if config.model_config is None or _stored(config):
        return
    settings = Settings.read()
    experiments.require_ready(settings)
    pairing.check_pair(config)
    for experiment in experiments.turned_on(settings):
        experiment.register()  # VLLM_PLUGINS may have left our plugin out
        settings = experiment.resolve(config, settings)
    for experiment in experiments.turned_on(settings):
        settings = experiment.configure(config, settings) or settings
        config.additional_config = {**config.additional_config, "graft": settings.given()}
    if _stored(config):
        defaults.fit_context(config)

    from graft.engine import metrics  # not before vLLM has set Prometheus up

    metrics.describe(settings.given())
    for experiment in experiments.turned_on(settings):
        for name, help in experiment.counters.items():
            metrics.counter(name, help)


def compile_factors(config: VllmConfig, factors: dict[str, Any]) -> None:
    if settings := dict(_stored(config)):
        factors["additional"] = {**factors["additional"], "graft": settings}
        for experiment in _turned_on(config):
            for name in experiment.run_time_settings:
                settings.pop(name, None)
            experiment.trim_compile_factors(config, factors)


def fits_lora(spec: SpeculativeConfig) -> bool:
    """vLLM wants room for every request's drafts at once, and a step never holds that many."""
    return getattr(spec.speculator_config, "is_cut_to_fit", False)


def choose_attention(
    config: VllmConfig,
    backend: AttentionBackendEnum | None,  # the user's
    layer: AttentionSelectorConfig,
    heads: int | None,
) -> AttentionBackendEnum | None:
    return backend or defaults.attention_backend(_turned_on(config), layer, heads)


def allow_experts(
    choice: str, experts: type, is_supported: bool, reason: str | None
) -> tuple[bool, str | None]:
    """`choice` is --moe-backend. What the user chose is judged later, by `check_model`."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if is_supported and choice == "auto" and config is not None:
        veto = defaults.why_not_experts(_turned_on(config), experts)
        return (False, veto) if veto else (True, reason)
    return is_supported, reason


def check_model(config: VllmConfig, model_config: ModelConfig, model: nn.Module) -> None:
    if model_config.runner_type != "draft":
        check_loaded(config, model)


def check_loaded(config: VllmConfig, model: nn.Module) -> None:
    """Most loaders have shown the model to `check_model` already, before fetching its weights."""
    if _stored(config) and not (state := ModelState.of(model)).is_checked:
        state.is_checked = True
        for experiment in _turned_on(config):
            experiment.check_model(config, model)


def drafter_config(config: VllmConfig, model_config: ModelConfig) -> VllmConfig:
    if model_config.runner_type == "draft":
        for experiment in _turned_on(config):
            config = experiment.drafter_config(config)
    return config


def decode_graphs(config: VllmConfig, widest: int) -> dict[int, int]:
    graphs: dict[int, int] = {}
    for experiment in _turned_on(config):
        graphs |= experiment.decode_graphs(config, widest)
    return graphs


def draft_states(config: VllmConfig) -> bool:
    return all(experiment.needs_draft_states for experiment in _turned_on(config))


def latent_rows(config: VllmConfig, rows: int) -> int:
    """`rows` is vLLM's own count: one for each request and each draft that it could have."""
    for experiment in _turned_on(config):
        rows = experiment.latent_rows(config, rows)
    return rows


def capture_mamba(config: VllmConfig, batch: Any, most_rows: int) -> Any:
    """Mamba's decode kernels read a request's rows from the device, so a bound on them will do."""
    return batch.replace(max_query_len=most_rows) if _turned_on(config) else batch


def filter_rows(config: VllmConfig, rows: int) -> int:
    """`rows` is vLLM's own count: one for each request and each draft that it could have."""
    for experiment in _turned_on(config):
        rows = experiment.filter_rows(config, rows)
    return rows


def cap_warm_up(runner: GPUModelRunner) -> int:
    """The result is the slots that the scheduler never fills at once, so nor may the warm-up."""
    limits = runner.scheduler_config
    most = _turned_on(runner.vllm_config) and limits.max_num_active_seqs
    return int(limits.max_num_seqs - most) if most else 0


def graph_support(runner: GPUModelRunner, stock: Any) -> Any:
    """`stock` is the `AttentionCGSupportInfo` of vLLM's own metadata builders."""
    for experiment in _turned_on(runner.vllm_config):
        stock = experiment.graph_support(runner, stock)
    return stock


def replace(owner: Any, name: str, stock: Any) -> Any:
    """The patches replace_* call this where vLLM makes one of its objects."""
    for experiment in _turned_on(owner.vllm_config):
        stock = experiment.replace(name, owner, stock)
    return stock


def record_routes(app: FastAPI) -> None:
    if experiments.turned_on(Settings.read()):
        from graft.engine.routes import RouteRecorder

        app.add_middleware(RouteRecorder)


def open_request(
    engine: AsyncLLM, request: EngineCoreRequest, collector: RequestOutputCollector
) -> RequestOutputCollector:
    config, params = engine.vllm_config, request.sampling_params
    if params is None or config.speculative_config is None or not _stored(config):
        return collector
    from graft.engine import routes, streams

    if _stored(config).get("memory") and not routes.takes_salt():
        privacy.mark_private(params)
    if not streams.needs_splitting(params):
        return collector
    outputs = engine.output_processor
    return streams.TokenCollector(request, outputs.tokenizer, outputs.stream_interval)


def join_scheduler(scheduler: Scheduler) -> None:
    settings = Settings(**_stored(scheduler.vllm_config))
    for experiment in experiments.turned_on(settings):
        experiment.join_scheduler(scheduler, settings)
    if _stored(scheduler.vllm_config):
        prefix_cache.join(scheduler)


def start_engine(core: EngineCore) -> None:
    for experiment in _turned_on(core.vllm_config):
        experiment.start_engine(core, Settings(**_stored(core.vllm_config)))


def sync_ranks(core: DPEngineCoreProc) -> None:
    function = SchedulerState.of(core.scheduler).sync_ranks
    if function and (core.step_counter == 1 or core.step_counter % core.dp_sync_interval == 0):
        from graft.engine import data_parallel

        if rows := function(functools.partial(data_parallel.gather, core)):
            core.collective_rpc(data_parallel.set_idle_rows, args=(rows,))


def idle_rows(runner: GPUModelRunner, stock: int, is_idle: bool) -> int:
    """The ranks share a whole CUDA graph only if all their requests have equally many rows."""
    return (is_idle and RunnerState.of(runner).idle_rows) or stock


def cache_drafter_blocks(
    manager: Any, request: Request, first: int, mask: list[bool] | None
) -> list[bool] | None:
    state = CacheState.find(manager)
    if mask is None or not (state and state.keeps_answers):
        return mask
    return prefix_cache.with_answer(manager, request, first, mask)


def num_drafts(scheduler: Scheduler, num_reqs: int, stock: int) -> int:
    state = SchedulerState.of(scheduler)
    if state.is_starting:
        return 0
    return state.num_drafts(num_reqs, stock) if state.num_drafts and num_reqs else stock


def may_pad(scheduler: Scheduler, params: SamplingParams) -> bool:
    state = SchedulerState.of(scheduler)
    return not state.is_starting and (state.may_pad is None or state.may_pad(params))


def stamp_step(scheduler: Scheduler, step: SchedulerOutput) -> None:
    """Every rank receives the step, so all of them change their settings on the same one."""
    state = SchedulerState.of(scheduler)
    if watcher := state.control:
        StepState.of(step).settings = watcher.settings
    for stamper in state.stampers:
        stamper(step)


def see_result(scheduler: Scheduler, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
    state, reports = SchedulerState.of(scheduler), getattr(output, "graft_reports", {})
    if state.is_starting:
        return
    if not state.reports:  # the first step verifies nothing: these are warm-up's counts
        state.sent = reports
    state.reports |= reports
    for observer in state.observers:
        observer(step, reports)


def count_delivered(
    scheduler: Scheduler,
    request: Request,
    stats: SpecDecodingStats | None,
    accepted: int,  # drafts, in the request's last step
    tokens: list[int],  # of that step, up to the request's end
) -> None:
    if _stored(scheduler.vllm_config) and len(tokens) <= accepted:
        delivered.recount(stats, request.spec_decode_metrics, accepted, len(tokens) - 1)


def send_counts(scheduler: Scheduler, stats: SchedulerStats) -> None:
    """Only the new counts are sent, since the statistics go to one API server of several."""
    state = SchedulerState.of(scheduler)
    if reports := state.reports:
        totals = {name: reports[name] for name in _counters() if name in reports}
        sent, state.sent = state.sent, totals
        stats.graft_counts = {name: max(0, n - sent.get(name, 0)) for name, n in totals.items()}


def record_counts(stats: SchedulerStats | None) -> None:
    if stats and stats.graft_counts:
        from graft.engine import metrics

        for name, count in stats.graft_counts.items():
            metrics.counter(name, _counters()[name]).inc(count)


def attach(runner: GPUModelRunner) -> None:
    settings = Settings(**_stored(runner.vllm_config))
    steps = [each.attach(runner, settings) for each in experiments.turned_on(settings)]
    RunnerState.of(runner).steps = steps


def begin_step(runner: GPUModelRunner, scheduled: SchedulerOutput) -> None:
    if scheduled.total_num_scheduled_tokens:  # an engine that sleeps may get an empty one
        for step in RunnerState.of(runner).steps:
            step.begin_step(scheduled)


def order_batch(
    runner: GPUModelRunner, scheduled: SchedulerOutput, req_ids: list[str]
) -> list[str]:
    for step in RunnerState.of(runner).steps:
        req_ids = step.order_batch(scheduled, req_ids)
    return req_ids


def count_tokens(
    runner: GPUModelRunner, num_reqs: int, num_tokens: int, num_drafts: np.ndarray | None
) -> int:
    for step in RunnerState.of(runner).steps:
        num_tokens = step.count_tokens(num_reqs, num_tokens, num_drafts)
    return num_tokens


def repeat_inputs(runner: GPUModelRunner, requests: BatchReqState, graph: Any) -> InputBatch | None:
    function = RunnerState.of(runner).repeat_inputs
    return function(requests, graph) if function else None


def repeat_slots(runner: GPUModelRunner) -> tuple[tuple[Tensor, ...], Tensor] | None:
    function = RunnerState.of(runner).repeat_slots
    return function() if function else None


def share_rows(runner: GPUModelRunner, stock: Any) -> Any:
    for step in RunnerState.of(runner).steps:
        stock = step.share_rows(stock)
    return stock


def lora_inputs(runner: GPUModelRunner, batch: InputBatch, stock: Any) -> Any:
    for step in RunnerState.of(runner).steps:
        stock = step.lora_inputs(batch, stock)
    return stock


def before_forward(
    runner: GPUModelRunner, scheduled: SchedulerOutput, batch: InputBatch, slot_mappings: Tensor
) -> None:
    steps, sent = RunnerState.of(runner).steps, StepState.of(scheduled)
    for step in steps:
        step.see_batch(batch, slot_mappings, sent.settings)
    for step in steps:
        step.before_forward(batch, slot_mappings)


def attend(layer: nn.Module, *inputs: Any) -> bool:
    """The patches attend* call this. True means that the last input, the output, is filled."""
    state = LayerState.of(layer)
    for function in (state.attend, state.attend_otherwise):
        if function is not None and function(layer, *inputs):
            return True
    return False


def recur(layer: nn.Module, *tensors: Tensor) -> bool:
    """The patches recur_* call this. True means that the last tensor, the output, is filled."""
    function = LayerState.of(layer).recur
    return function is not None and function(layer, *tensors)


def select_keys(layer: nn.Module, selector: SparseIndexerTopk, *inputs: Any) -> bool:
    """The patches select_* call this for an indexer's cache. True means that the ids are filled."""
    function = LayerState.of(layer).select
    return function is not None and function(layer, selector, *inputs)


def after_experts(layer: nn.Module, output: Any) -> None:
    state = LayerState.find(layer)
    if state and state.after_experts:
        state.after_experts(output)


def before_verify(sampler: Sampler, logits: Tensor, drafts: Tensor) -> None:
    if function := SamplerState.of(sampler).before_verify:
        function(logits, drafts)


def count_drafts(runner: GPUModelRunner, batch: InputBatch) -> tuple[Tensor, Tensor] | None:
    if (function := RunnerState.of(runner).count_drafts) is None:
        return None
    drafted, verified = function(batch)
    return drafted, count_verified(runner, verified)


def count_verified(runner: GPUModelRunner, num_verified: Tensor) -> Tensor:
    for step in RunnerState.of(runner).steps:
        num_verified = step.count_verified(num_verified)
    return num_verified


def dflash2_drafted(speculator: DFlash2Speculator, requests: int) -> None:
    if function := SpeculatorState.of(speculator).drafted:
        function(speculator, requests)


def after_sample(
    runner: GPUModelRunner,
    batch: InputBatch,
    num_sampled: Tensor,
    hidden_states: Tensor,
    aux_hidden_states: list[Tensor] | None,
) -> None:
    for step in RunnerState.of(runner).steps:
        step.after_sample(batch, num_sampled, hidden_states, aux_hidden_states)


def skip_drafter(
    runner: GPUModelRunner,
    batch: InputBatch,
    slot_mappings: dict[str, Tensor],
    aux_hidden_states: list[Tensor] | None,
) -> bool:
    """True ends the step. A KV connector has work after the drafter, so it rules that out."""
    steps = () if runner.vllm_config.kv_transfer_config else RunnerState.of(runner).steps
    return any(step.skip_drafter(batch, slot_mappings, aux_hidden_states) for step in steps)


def after_draft(
    runner: GPUModelRunner, batch: InputBatch, num_sampled: Tensor, drafts: Tensor
) -> Tensor:
    for step in RunnerState.of(runner).steps:
        drafts = step.after_draft(batch, num_sampled, drafts)
    return drafts


def send_drafts(runner: GPUModelRunner, batch: InputBatch, drafts: Tensor) -> Tensor:
    for step in RunnerState.of(runner).steps:
        drafts = step.send_drafts(batch, drafts)
    return drafts


def after_stage(runner: GPUModelRunner, batch: InputBatch) -> None:
    for step in RunnerState.of(runner).steps:
        step.after_stage(batch)


def before_receive(runner: GPUModelRunner, scheduled: SchedulerOutput) -> None:
    for step in RunnerState.of(runner).steps if runner.use_pp else ():
        step.before_receive(scheduled)


def end_warm_up(runner: GPUModelRunner) -> None:
    for step in RunnerState.of(runner).steps:
        step.end_warm_up()


def new_weights(runner: GPUModelRunner) -> None:
    for step in RunnerState.of(runner).steps:
        step.new_weights()


def report_step(runner: GPUModelRunner, output: ModelRunnerOutput) -> ModelRunnerOutput:
    steps = RunnerState.of(runner).steps
    reports = {name: each for step in steps for name, each in step.report().items()}
    if not reports:
        return output
    from graft.engine.report import ReportingOutput  # vLLM imports this module before its outputs

    return ReportingOutput(output, reports)


def may_chunk_scores() -> bool:
    state = SelectorState.find()
    return state is None or not state.needs_all_rows


def may_fuse_topk() -> bool:
    return not topk_is_replaced()


def topk_is_replaced(selector: SparseIndexerTopk | None = None) -> bool:
    state = SelectorState.find(selector)
    return state is not None and state.topk is not None


def topk_prefill(
    selector: SparseIndexerTopk | None,
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    out: Tensor,
    k: int,
) -> bool:
    """True means that graft has filled `out`."""
    state, rows = SelectorState.find(selector), len(scores)
    if state is None or state.topk is None:
        return False
    state.topk(scores, starts if starts is None else starts[:rows], ends[:rows], out[:rows, :k])
    return True


def topk_decode(
    selector: SparseIndexerTopk, scores: Tensor, lengths: Tensor, next_n: int, out: Tensor, k: int
) -> bool:
    return topk_is_replaced(selector) and topk_prefill(
        selector, scores, None, selector._row_ends(lengths, next_n, len(scores)), out, k
    )


def topk_blocks(scores: Tensor, ends: Tensor, first: int, last: int, out: Tensor) -> bool:
    state = SelectorState.find()
    if state is None or state.select_blocks is None:
        return False
    state.select_blocks(scores, ends, first, last, out)
    return True


@functools.cache
def _counters() -> dict[str, str]:
    return {name: help for each in experiments.available() for name, help in each.counters.items()}


def _turned_on(config: VllmConfig) -> list[experiments.Experiment]:
    return experiments.turned_on(Settings(**_stored(config)))


def _stored(config: VllmConfig) -> dict[str, Any]:
    extra = config.additional_config
    return extra.get("graft", {}) if isinstance(extra, dict) else {}
