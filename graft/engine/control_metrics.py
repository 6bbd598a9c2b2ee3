"""Puts the status file on /metrics, which another process than the watcher's serves."""

import functools
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from graft.control.folder import state_of
from graft.control.status import Status


class ControlCollector(Collector):
    path: Path | None = None

    def collect(self) -> Iterator[Metric]:
        if self.path is None:
            return
        folder = GaugeMetricFamily(
            "graft:control_folder", "1 for the control folder's state.", labels=["state"]
        )
        folder.add_metric([state_of(self.path.parent)], 1)
        yield folder
        if not (status := Status.read(self.path)):
            return
        yield CounterMetricFamily(
            "graft:control_refusals", "Control files refused.", status.refusals
        )
        yield GaugeMetricFamily("graft:control_ok", "0 while the file is bad.", not status.error)
        values = GaugeMetricFamily("graft:control_value", "Settings in effect.", labels=["name"])
        for name, value in status.values.items():
            if value != "auto":
                values.add_metric([name], value)
        yield values


@functools.cache
def collector() -> ControlCollector:
    instance = ControlCollector()
    REGISTRY.register(instance)
    return instance
