"""vLLM loads this general plugin in each of its processes, patched or not."""

from graft import experiments
from graft.settings import Settings


def register() -> None:
    experiments.require_ready(Settings.read())
    for experiment in experiments.available():
        experiment.register()
