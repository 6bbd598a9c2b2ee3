"""`Planner` joins vLLM's scheduler, and sends each step's `Plan` to every rank."""

from typing import Any

from vllm import SamplingParams
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from graft.engine.graph_limits import ranks_step_together
from graft.engine.state import Gather, SchedulerState, StepState
from graft.settings import CHAIN, Settings

from ..batch import Plan
from ..shape import PATH
from ..sizing.costs import Graphs
from ..sizing.sizer import Sizer
from .answers import Collector
from .config import shape_of
from .progress import ProgressKeeper
from .timer import StepTimer
from .unread import UnreadChunks

PLAN = RESULT = "tree"  # the keys in a step's notes, and in a worker's report
_SAMPLE = 33  # requests that tell a large batch's regime


def is_planned(step: SchedulerOutput) -> bool:
    """The steps of vLLM's warm-up bypass the scheduler, and so come with no plan."""
    return PLAN in StepState.of(step).notes


def plan_of(step: SchedulerOutput) -> Plan:
    return StepState.of(step).notes.get(PLAN) or Plan(_nodes_of(step))


def join_scheduler(scheduler: Scheduler, settings: Settings) -> None:
    state, planner = SchedulerState.of(scheduler), Planner(scheduler, settings)
    state.num_drafts, state.may_pad = planner.num_drafts, planner.may_pad
    state.kept[Planner] = planner
    state.stampers.append(planner.stamp)
    state.sync_ranks = planner.sync_ranks
    state.observers += [scheduler.structured_output_manager.see_result, planner.see_result]
    has_stages = scheduler.vllm_config.parallel_config.pipeline_parallel_size > 1
    if has_stages and settings.tree != PATH:  # vLLM commits one path by itself
        keeper = ProgressKeeper()
        state.stampers.append(keeper.stamp)
        state.observers.append(keeper.see_result)


class Planner:
    def __init__(self, scheduler: Scheduler, boot: Settings) -> None:
        self.boot, self.scheduler, self.state = boot, scheduler, SchedulerState.of(scheduler)
        self.collector = Collector(scheduler.requests) if boot.memory else None
        self.sizer = _sizer(scheduler) if boot.nodes == "auto" else None
        self.timer, self.unread = StepTimer(scheduler.requests), UnreadChunks(scheduler)
        # These two are for the step that is being scheduled.
        self.next_mean_nodes: int | None = None
        self.regime = 0
        self.last_plan = Plan(0)
        # A MoE's data-parallel ranks share a step's CUDA graph only if their trees are equal.
        self.is_in_step = ranks_step_together(scheduler.vllm_config)
        self.agreed_nodes = shape_of(scheduler.vllm_config.speculative_config).chain_nodes
        self.idle_nodes: int | None = None  # as the workers know them

    @classmethod
    def of(cls, scheduler: Scheduler) -> "Planner":
        planner: Planner = SchedulerState.of(scheduler).kept[cls]
        return planner

    def may_pad(self, params: SamplingParams) -> bool:
        """Padding suits only trees of one size. vLLM would report it as more tokens of a prompt."""
        return self.sizer is None and params.prompt_logprobs is None

    def num_drafts(self, num_reqs: int, stock: int) -> int:
        if self.sizer is None:
            return stock
        self.timer.start()
        settings, running = self.settings, self.scheduler.running
        running = running[:: 1 + len(running) // _SAMPLE]
        grammars = sum(request.use_structured_output for request in running)
        filters = sum(_has_filter(request.sampling_params) for request in running)
        self.regime = self.sizer.regimes.enter(grammars, filters, len(running))
        if self.is_in_step:
            return self._nodes_in_step(self.sizer)
        nodes, self.next_mean_nodes = self.sizer.choose(num_reqs, settings)
        return nodes

    def sync_ranks(self, gather: Gather) -> int | None:
        """Until the next call, every rank takes the size that the busiest one picks.

        The result is that size's rows, if this rank is idle and its workers do not know them yet.
        """
        if self.sizer is None:
            return None
        requests, settings = len(self.scheduler.running), self.settings
        is_choosing = requests and settings.nodes == "auto"
        nodes = self.sizer.choose(requests, settings)[0] if is_choosing else self.agreed_nodes
        _, self.agreed_nodes = max(gather([requests, nodes]))
        nodes = self._nodes_in_step(self.sizer)
        if requests or nodes == self.idle_nodes:
            return None
        self.idle_nodes = nodes
        return nodes + 1

    def _nodes_in_step(self, sizer: Sizer) -> int:
        if self.settings.nodes == "auto":
            return int(min(self.agreed_nodes, self.settings.max_nodes))
        return sizer.choose(1, self.settings)[0]

    @property
    def settings(self) -> Settings:
        return self.state.control.settings if self.state.control else self.boot

    def stamp(self, step: SchedulerOutput) -> None:
        memory = self.collector.collect(step) if self.collector else None
        if step.total_num_scheduled_tokens:
            if self.is_in_step and self.sizer:
                self.idle_nodes = self._nodes_in_step(self.sizer)
            if self.is_in_step and not step.num_spec_tokens_to_schedule:
                step.skip_drafts = True  # this rank's vote
            sent = StepState.of(step)
            is_chain = sent.settings is not None and sent.settings.nodes == CHAIN
            means = (self.next_mean_nodes, self.last_plan.next_mean_nodes)
            is_unread = not self.is_in_step and self.unread.are_all(step)
            self.last_plan = Plan(
                _nodes_of(step), *means, is_chain, memory, self.idle_nodes, self.regime, is_unread
            )
            sent.notes[PLAN] = self.last_plan

    def see_result(self, step: SchedulerOutput, reports: dict[str, Any]) -> None:
        if self.sizer is None:
            return
        if timed := self.timer.take():
            self.sizer.regimes.observe(*timed)
            seconds, plain_seconds = self.sizer.regimes.totals()
            self.state.reports.update(step_seconds=seconds, plain_step_seconds=plain_seconds)
        if result := reports.get(RESULT):
            self.sizer.see_result(plan_of(step), result)
            self.timer.stop(step, plan_of(step), result)


def _has_filter(params: SamplingParams) -> bool:
    return bool(params.top_k > 0 or params.top_p < 1)


def _nodes_of(step: SchedulerOutput) -> int:
    return 0 if step.skip_drafts else int(step.num_spec_tokens_to_schedule)


def _sizer(scheduler: Scheduler) -> Sizer:
    compilation = scheduler.vllm_config.compilation_config
    graphs = Graphs(decode_cudagraph_capture_max_tokens(compilation), 0)
    if compilation.cudagraph_mode.mixed_mode():
        graphs = graphs._replace(mixed=compilation.max_prefill_cudagraph_capture_tokens or 0)
    shape = shape_of(scheduler.vllm_config.speculative_config)
    return Sizer(shape, graphs, scheduler.max_num_scheduled_tokens)
