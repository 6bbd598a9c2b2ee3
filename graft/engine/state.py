"""graft keeps one typed state object on each of vLLM's objects, in its attribute `graft`.

`SchedulerState.of(scheduler)` gives the scheduler's, and so on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from graft.engine.watcher import Watcher
    from graft.experiments import StepHooks
    from graft.settings import Settings

# It takes this data-parallel rank's numbers, and gives those of every rank.
Gather = Callable[[list[int]], list[list[int]]]


@dataclass
class _State:
    @classmethod
    def of(cls, owner: object) -> Self:
        return cls.find(owner) or vars(owner).setdefault("graft", cls())

    @classmethod
    def find(cls, owner: object) -> Self | None:
        """An object that has no state is left as it is."""
        return vars(owner).get("graft")


@dataclass
class SchedulerState(_State):
    # Each is called with every finished step, and with what `StepHooks.report` gave for it.
    observers: list[Callable[[SchedulerOutput, dict[str, Any]], None]] = field(default_factory=list)
    # Each is called with every step that is about to be sent, and may add to its `notes`.
    stampers: list[Callable[[SchedulerOutput], None]] = field(default_factory=list)
    # Takes a step's requests and vLLM's own choice, and gives the drafts to make for each request.
    num_drafts: Callable[[int, int], int] | None = None
    # Whether a prefill of one token may be padded to the size of a decode step.
    may_pad: Callable[[SamplingParams], bool] | None = None
    # Every data-parallel rank of a MoE calls it between the same two steps, now and then.
    # The result is a new `RunnerState.idle_rows` for the rank's workers, or None.
    sync_ranks: Callable[[Gather], int | None] | None = None
    control: Watcher | None = None
    kept: dict[type, Any] = field(default_factory=dict)  # by class: an experiment's own objects
    is_starting: bool = False  # the steps are graft's own: nothing drafts in them, or counts them
    reports: dict[str, Any] = field(default_factory=dict)  # the latest, by name
    sent: dict[str, Any] = field(default_factory=dict)  # the totals that /metrics already has


@dataclass
class CacheState(_State):
    """The owner is the manager of one KV group."""

    keeps_answers: bool = False  # in the prefix cache


@dataclass
class StepState(_State):
    """A step's state travels to every rank on its `SchedulerOutput`."""

    settings: Settings | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # from `SchedulerState.stampers`


@dataclass
class RunnerState(_State):
    steps: list[StepHooks] = field(default_factory=list)
    kept: dict[type, Any] = field(default_factory=dict)  # by class: what outlives a KV cache
    # [max_num_reqs, drafts], where they are no chain: each draft's chance to be accepted
    survival: Tensor | None = None
    idle_rows: int | None = None  # of the batch that an idle data-parallel rank runs
    # These do some of vLLM's work with fewer launches. The patches of those names call them.
    repeat_inputs: Callable[..., InputBatch | None] | None = None
    repeat_slots: Callable[[], tuple[tuple[Tensor, ...], Tensor] | None] | None = None
    count_drafts: Callable[[InputBatch], tuple[Tensor, Tensor]] | None = None


@dataclass
class ModelState(_State):
    is_checked: bool = False  # by every experiment


@dataclass
class LayerState(_State):
    # Takes the layer, query, key, value, metadata and output. True if it has filled the output.
    attend: Callable[..., bool] | None = None
    attend_otherwise: Callable[..., bool] | None = None  # is asked if `attend` has not
    # The same for a recurrent layer. Takes the layer, its inputs and its output.
    recur: Callable[..., bool] | None = None
    # The same for an indexer's cache. Takes the layer, a top-k, the scores, their ends and the ids.
    select: Callable[..., bool] | None = None
    after_experts: Callable[[Any], None] | None = None  # of a MoE layer. Takes their output.
    reserved: Any = None  # made with the model, so that vLLM counts its memory as the model's


@dataclass
class SamplerState(_State):
    before_verify: Callable[[Tensor, Tensor], None] | None = None  # the logits, and the drafts


@dataclass
class SpeculatorState(_State):
    drafted: Callable[[Any, int], None] | None = None  # DFlash2's speculator, and its requests


@dataclass
class SelectorState(_State):
    """The selector is the object that picks the keys for sparse attention.

    All the engines of a process share that object. So this is kept on the first layer of the engine
    that is being built or run, and the owner that `of` and `find` get makes no difference.
    """

    topk: Callable[[Tensor, Tensor | None, Tensor, Tensor], None] | None = None
    select_blocks: Callable[[Tensor, Tensor, int, int, Tensor], None] | None = None
    needs_all_rows: bool = False  # of a decode step's scores at once

    @classmethod
    def of(cls, owner: object = None) -> Self:
        return cls.find() or vars(_first_layer()).setdefault("graft_selector", cls())

    @classmethod
    def find(cls, owner: object = None) -> Self | None:
        return getattr(_first_layer(), "graft_selector", None)


def _first_layer() -> object:
    from vllm.config import get_current_vllm_config_or_none
    from vllm.forward_context import get_forward_context, is_forward_context_available

    layers = {}
    if is_forward_context_available():
        layers = get_forward_context().no_compile_layers
    elif (config := get_current_vllm_config_or_none()) is not None:
        layers = config.compilation_config.static_forward_context
    return next(iter(layers.values()), None)
