"""An experiment extends `Experiment`, and graft finds the ones that are installed or mounted."""

from __future__ import annotations

import functools
import graphlib
import importlib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from graft.errors import GraftError
from graft.manifests import Manifest, manifests
from graft.patcher.plan import require_applied
from graft.settings import Settings, flag

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_BUILT_IN = ("graft.engine.control", "graft.topk.feature")
# These carry `StepHooks.report` to the scheduler, and its counters on to /metrics.
REPORT_PATCHES = (
    "join_scheduler",
    "record_counts",
    "report_step",
    "see_result",
    "send_counts",
    "stats_field",
)
# What the other counters are divided by. vLLM's own count of drafts leaves out the step that async
# scheduling has started by the time a request ends.
VERIFIED_STEPS = {"verified_steps": "Steps in which the target has verified a request's drafts."}


class StepHooks:
    """An experiment takes part in each real step of one model runner through these hooks.

    Every experiment finishes one method before any starts the next, so their order is no matter.
    """

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        """A step begins while the KV blocks freed since the last one still have no new owner."""

    def order_batch(self, scheduled: SchedulerOutput, req_ids: list[str]) -> list[str]:
        """The requests that have drafts must still come first."""
        return req_ids

    def count_tokens(self, num_reqs: int, num_tokens: int, num_drafts: np.ndarray | None) -> int:
        """The step runs the rows returned. If they are fewer, `share_rows` must share them out."""
        return num_tokens

    def share_rows(self, stock: Any) -> Any:
        """The returned object replaces vLLM's adaptive verification in this step's batch."""
        return stock

    def lora_inputs(self, batch: InputBatch, stock: Any) -> Any:
        """vLLM's `make_lora_inputs` gave `stock` for the rows that were scheduled."""
        return stock

    def see_batch(
        self,
        batch: InputBatch,
        slot_mappings: Tensor,  # [KV groups, tokens]
        settings: Settings | None,  # this step's on every rank, if there is a control file
    ) -> None:
        """The batch is as vLLM made it. Only `is_padding`, which marks dead rows, may change."""

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        """An experiment may change the inputs of the forward pass."""

    def count_verified(self, num_verified: Tensor) -> Tensor:
        """An experiment may correct each request's count of verified drafts, for vLLM's metrics."""
        return num_verified

    def after_sample(
        self,
        batch: InputBatch,
        num_sampled: Tensor,  # [requests]
        hidden_states: Tensor,  # [tokens, hidden]
        aux_hidden_states: list[Tensor] | None,
    ) -> None: ...

    def skip_drafter(
        self,
        batch: InputBatch,
        slot_mappings: dict[str, Tensor],  # by layer
        aux_hidden_states: list[Tensor] | None,
    ) -> bool:
        """True ends the step with no `after_draft`. The experiment must have emptied the drafts."""
        return False

    def after_draft(self, batch: InputBatch, num_sampled: Tensor, drafts: Tensor) -> Tensor:
        """The next step verifies the drafts that are returned. `drafts` holds those so far."""
        return drafts

    def send_drafts(self, batch: InputBatch, drafts: Tensor) -> Tensor:
        """A pipeline's last stage sends what is returned to the others, in place of the drafts."""
        return drafts

    def after_stage(self, batch: InputBatch) -> None:
        """An earlier stage of a pipeline has run its layers. It neither samples nor drafts."""

    def before_receive(self, scheduled: SchedulerOutput) -> None:
        """In a pipeline, this comes first in every step, even in one with no tokens."""

    def end_warm_up(self) -> None:
        """vLLM's warm-up requests have finished, and should leave no trace."""

    def new_weights(self) -> None:
        """The target's weights have been replaced, so what was learned of them no longer holds."""

    def report(self) -> dict[str, Any]:
        """The report goes with the step's output to `SchedulerState.observers`."""
        return {}


class Experiment:
    """Each folder of experimental/ defines one, as EXPERIMENT. Importing it must be cheap."""

    switch: ClassVar[str]  # the setting that turns it on
    patches: ClassVar[tuple[str, ...]]  # the scripts of patches/ that it needs
    default: ClassVar[str] = "1"  # of the switch, in an image that the experiment is baked into
    title: ClassVar[str] = ""  # its row in `graft check`; blank for none
    # The attention backends that it runs on, if not on all. One of them becomes vLLM's default.
    attention_backends: ClassVar[tuple[str, ...]] = ()
    # Whether vLLM must keep a state for each draft, in layers that are recurrent.
    needs_draft_states: ClassVar[bool] = True
    # Its settings that do not change the compiled model. They stay out of the key of vLLM's cache.
    run_time_settings: ClassVar[tuple[str, ...]] = ()
    # Each one's help, by the name under which `StepHooks.report` gives its running total.
    counters: ClassVar[Mapping[str, str]] = {}

    def register(self) -> None:
        """Every process calls this for vLLM's plugin points, even with the experiment off."""

    def resolve(self, config: VllmConfig, settings: Settings) -> Settings:
        """An experiment may settle what the user left open, before any experiment's `configure`."""
        return settings

    def variant(self, settings: Settings) -> Experiment:
        """The result stands in for this experiment under those settings."""
        return self

    def configure(self, config: VllmConfig, settings: Settings) -> Settings | None:
        """An experiment may adjust the configuration or raise GraftError, before weights load.

        It is asked once, and may return the settings with its defaults filled in, for the rest of
        the engine.
        """
        return None

    def trim_compile_factors(self, config: VllmConfig, factors: dict[str, Any]) -> None:
        """The compile cache's key may change. `factors["additional"]["graft"]` has the settings."""

    def why_idle(self, config: VllmConfig) -> str | None:
        """An experiment that starts with this model, but does nothing for it, says why."""
        return None

    def why_not_experts(self, experts: type) -> str | None:
        """A reason makes vLLM pass over this MoE kernel, when the choice is left to it."""
        return None

    def check_model(self, config: VllmConfig, model: nn.Module) -> None:
        """A target whose layers will not do raises GraftError. They may have no weights yet."""

    def drafter_config(self, config: VllmConfig) -> VllmConfig:
        """The drafter's layers are built from the returned config. A change needs a copy."""
        return config

    def decode_graphs(self, config: VllmConfig, widest: int) -> dict[int, int]:
        """Each number of rows a request maps to the largest batch to capture. {} keeps vLLM's."""
        return {}

    def latent_rows(self, config: VllmConfig, rows: int) -> int:
        """vLLM's own MLA kernel has to decode at most this many rows at once."""
        return rows

    def filter_rows(self, config: VllmConfig, rows: int) -> int:
        """Top-k and top-p get at most this many rows of logits at once. `rows` is vLLM's count."""
        return rows

    def graph_support(self, runner: GPUModelRunner, stock: Any) -> Any:
        """The result says which batches the target's layers can take in a CUDA graph."""
        return stock

    def replace(self, name: str, owner: Any, stock: Any) -> Any:
        """vLLM has just made `stock` for the owner's attribute `name`, and keeps the result."""
        return stock

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        """An experiment joins once, in the process that schedules the steps."""

    def start_engine(self, core: EngineCore, settings: Settings) -> None:
        """The engine can run steps now, and takes no user's request until this returns."""

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        """An experiment joins a model runner, and again whenever that gets a new KV cache."""
        return StepHooks()


@functools.cache
def available() -> tuple[Experiment, ...]:
    """The built-in features are always available, and so is each folder of experimental/."""
    found = [f"graft.experimental.{name}" for name in _mounted()]
    return tuple(importlib.import_module(name).EXPERIMENT for name in [*_BUILT_IN, *found])


def _mounted() -> list[str]:
    """Each folder comes before those that it needs, since it refines what they then do."""
    folder = importlib.import_module("graft.experimental")
    names = [module.name for module in pkgutil.iter_modules(folder.__path__)]
    needs = {name: manifests().get(name, Manifest()).needs for name in names}
    for name in names:
        if missing := [other for other in needs[name] if other not in names]:
            raise GraftError(f"The experiment {name} needs {missing[0]}, which is not mounted.")
    users = {name: [other for other in names if name in needs[other]] for name in names}
    return list(graphlib.TopologicalSorter(users).static_order())


def named(folder: str) -> Experiment:
    return importlib.import_module(f"graft.experimental.{folder}").EXPERIMENT


def turned_on(settings: Settings) -> list[Experiment]:
    return [each.variant(settings) for each in available() if each.switch in settings.given()]


def require_ready(settings: Settings) -> None:
    """Settings are refused if their experiment or its patches are missing."""
    experiments = turned_on(settings)
    # A class may be defined in any module of its experiment's folder.
    modules = [f"{type(each).__module__}." for each in available()]
    overlays = {
        setting: manifest.overlay
        for name, manifest in manifests().items()
        if not any(module.startswith(f"graft.experimental.{name}.") for module in modules)
        for setting in manifest.settings
    }
    for setting, overlay in overlays.items():
        if setting in settings.given():
            raise GraftError(
                f"{flag(setting)} needs an experiment that is not mounted. Add `-f {overlay}` to "
                "the docker compose command."
            )
    for experiment in experiments:
        require_applied(experiment.patches, flag(experiment.switch))
