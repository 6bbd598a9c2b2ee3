"""What an experiment is, and how graft finds the ones that are installed or mounted."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from graft.errors import GraftError
from graft.patcher.plan import require_applied
from graft.settings import Settings, flag

if TYPE_CHECKING:
    from torch import Tensor
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_BUILT_IN = ("graft.control.feature", "graft.topk.feature")
# Settings that turn an experiment on, with the compose overlay that mounts it.
_SWITCHES = {"tree": "compose/tree.yaml", "trunc": "compose/draft_trunc.yaml"}
# That carry `StepHooks.report` to the scheduler, and its counters on to /metrics.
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
    """An experiment's part in each real step of one model runner.

    Every experiment finishes one method before any starts the next, so their order is no matter.
    """

    def see_batch(
        self,
        batch: InputBatch,
        slot_mappings: Tensor,  # [KV groups, tokens]
        settings: Settings | None,  # this step's on every rank, if there is a control file
    ) -> None:
        """See the batch as vLLM made it. Only `is_padding` may be changed: it marks dead rows."""

    def before_forward(self, batch: InputBatch, slot_mappings: Tensor) -> None:
        """Change the inputs of the forward pass."""

    def count_verified(self, num_verified: Tensor) -> Tensor:
        """Correct each request's count of verified drafts, for vLLM's metrics."""
        return num_verified

    def after_sample(
        self,
        batch: InputBatch,
        num_sampled: Tensor,  # [requests]
        hidden_states: Tensor,  # [tokens, hidden]
        aux_hidden_states: list[Tensor] | None,
    ) -> None: ...

    def report(self) -> dict[str, Any]:
        """What goes with the step's output to the functions in `scheduler.graft_observers`."""
        return {}


class Experiment:
    """Each folder of experimental/ defines one, as EXPERIMENT. Importing it must be cheap."""

    switch: ClassVar[str]  # the setting that turns it on
    patches: ClassVar[tuple[str, ...]]  # the scripts of patches/ that it needs
    default: ClassVar[str] = "1"  # of the switch, in an image that the experiment is baked into
    # Each one's help, by the name under which `StepHooks.report` gives its running total.
    counters: ClassVar[Mapping[str, str]] = {}

    def register(self) -> None:
        """Use vLLM's plugin points. Runs in every process, whether this is on or not."""

    def configure(self, config: VllmConfig, settings: Settings) -> Settings | None:
        """Adjust the configuration, or raise GraftError. Runs once, before weights load.

        May return the settings with its defaults filled in, for the rest of the engine.
        """
        return None

    def decode_graphs(self, config: VllmConfig, widest: int) -> dict[int, int]:
        """The most requests to capture for each number of rows a request; empty for vLLM's own."""
        return {}

    def admit(self, params: SamplingParams) -> None:
        """See a new request, in the process that serves /metrics."""

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        """Runs once, in the process that schedules the steps."""

    def attach(self, runner: GPUModelRunner, settings: Settings) -> StepHooks:
        """Join a model runner. Runs again whenever the runner gets a new KV cache."""
        return StepHooks()


@functools.cache
def available() -> tuple[Experiment, ...]:
    """The features that are always installed, and the folders of experimental/."""
    folder = importlib.import_module("graft.experimental")
    found = [f"{folder.__name__}.{module.name}" for module in pkgutil.iter_modules(folder.__path__)]
    return tuple(importlib.import_module(name).EXPERIMENT for name in [*_BUILT_IN, *found])


def named(folder: str) -> Experiment:
    return importlib.import_module(f"graft.experimental.{folder}").EXPERIMENT


def turned_on(settings: Settings) -> list[Experiment]:
    return [experiment for experiment in available() if experiment.switch in settings.given()]


def require_ready(settings: Settings) -> None:
    """Refuse settings whose experiment or patches are missing."""
    experiments = turned_on(settings)
    for switch, overlay in _SWITCHES.items():
        if switch in settings.given() and all(each.switch != switch for each in experiments):
            raise GraftError(
                f"{flag(switch)} needs an experiment that is not mounted. Add `-f {overlay}` to "
                "the docker compose command."
            )
    for experiment in experiments:
        require_applied(experiment.patches, flag(experiment.switch))
