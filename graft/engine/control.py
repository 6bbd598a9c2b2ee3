"""--control joins the watcher to the engine."""

from __future__ import annotations

import logging
import multiprocessing
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from graft.control.folder import WRITABLE, state_of
from graft.engine.limits import ranks_schedule_alone
from graft.engine.state import SchedulerState
from graft.errors import GraftError
from graft.experiments import Experiment
from graft.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler

logger = logging.getLogger("vllm.graft.control")


class Control(Experiment):
    switch = "control"
    patches = ("before_forward", "compile_factors", "configure", "join_scheduler", "stamp_step")
    run_time_settings = ("control",)

    def configure(self, config: VllmConfig, settings: Settings) -> None:
        from graft.engine.control_metrics import collector, share

        if ranks_schedule_alone(config):
            raise GraftError(
                "With external_launcher on several GPUs, each rank would take a change of the "
                "control file in another step. Leave out --control."
            )
        path = _path(settings)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GraftError(
                f"--control needs a folder, and {path.parent} cannot be made: {error.strerror}."
            ) from None
        if (state := state_of(path.parent)) != WRITABLE:
            logger.info("graft: %s is followed, although its folder is %s.", path, state)
        collector().path = path
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            share()

    def join_scheduler(self, scheduler: Scheduler, settings: Settings) -> None:
        from graft.engine.watcher import Watcher

        watcher = Watcher(_path(settings), settings, _api_process())
        SchedulerState.of(scheduler).control = watcher
        weakref.finalize(scheduler, watcher.stopped.set)
        watcher.start()


def _api_process() -> int | None:
    """The API server is the engine's parent, unless the engine runs in its caller or under Ray."""
    # By id: a data-parallel sibling, forked later, holds open the pipe that is_alive() reads.
    parent = multiprocessing.parent_process()
    is_engine = multiprocessing.current_process().name.startswith("EngineCore")
    return parent.pid if parent and is_engine else None


def _path(settings: Settings) -> Path:
    assert settings.control
    return Path(settings.control).expanduser().absolute()


EXPERIMENT = Control()
