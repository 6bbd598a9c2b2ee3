"""The status file goes on /metrics, which is not served by the watcher's process.

/metrics needs no API key, so no label holds the control file's text or its path.
"""

import functools
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import REGISTRY, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from graft.control import probe
from graft.control.folder import state_of
from graft.control.heartbeat import Heartbeat
from graft.settings import CHAIN

_SHARE_SECONDS = 0.5


class ControlCollector(Collector):
    path: Path | None = None

    def __init__(self) -> None:
        self._heartbeat = functools.cache(Heartbeat)  # by path

    def collect(self) -> Iterator[Metric]:
        if self.path is None:
            return
        yield _fact("folder", "the control folder's state", state=state_of(self.path.parent))
        if not (status := self._heartbeat(self.path).read()):
            return
        yield CounterMetricFamily(
            "graft:control_refusals", "Control files refused.", status.refusals
        )
        yield GaugeMetricFamily("graft:control_ok", "0 while the file is bad.", not status.error)
        values = GaugeMetricFamily("graft:control_value", "Settings in effect.", labels=["name"])
        for name, value in status.values.items():
            if value == CHAIN:
                values.add_metric([CHAIN], 1)
            elif value != "auto":
                values.add_metric([name], value)
        yield values
        yield _fact("server", "the server's name in its status file", id=status.server)
        yield _fact(
            "file", "the file last read", digest=status.digest or "", error=status.cause or ""
        )
        if seen := probe.seen_beside(self.path):
            yield _fact("probe", "the file that `graft ctl` put beside the control file", id=seen)
        if status.trial:
            yield _fact("trial", "a command that is trying settings", holder=status.trial["holder"])


def _fact(name: str, subject: str, **labels: str) -> Metric:
    family = GaugeMetricFamily(f"graft:control_{name}", f"1 for {subject}.", labels=[*labels])
    family.add_metric([*labels.values()], 1)
    return family


@functools.cache
def collector() -> ControlCollector:
    instance = ControlCollector()
    REGISTRY.register(instance)
    return instance


@functools.cache
def share() -> None:
    """Several API servers serve only Prometheus's shared files, so a thread copies ours there."""
    threading.Thread(target=_keep_copying, name="graft-control-metrics", daemon=True).start()


def _keep_copying() -> None:
    copied: set[Gauge] = set()
    while True:
        current = set()
        for family in collector().collect():
            for sample in family.samples:
                gauge = _shared(sample.name, family.documentation, *sample.labels)
                series = gauge.labels(**sample.labels) if sample.labels else gauge
                series.set(sample.value)
                current.add(series)
        for series in copied - current:
            series.set(math.nan)  # those files cannot drop a series
        copied = current
        time.sleep(_SHARE_SECONDS)


@functools.cache
def _shared(name: str, help: str, *labels: str) -> Gauge:
    return Gauge(name, help, labels, registry=None, multiprocess_mode="livemostrecent")
