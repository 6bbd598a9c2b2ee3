"""graft's figures go on vLLM's /metrics. The process that serves it imports this module."""

import functools
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from graft.patcher.package import Package
from graft.patcher.patch import shipped_patches
from graft.patcher.plan import is_applied
from graft.settings import Settings

_PATCHES = Gauge("graft:patch", "1 if it is applied.", ["name"], multiprocess_mode="max")
_SETTINGS = Gauge("graft:setting", "The boot settings.", ["name", "value"], multiprocess_mode="max")


def describe(settings: Mapping[str, Any]) -> None:
    for name, applied in _patch_states().items():
        _PATCHES.labels(name).set(applied)
    for name, value in settings.items():
        # /metrics needs no API key, so it says that a file is in use, and not where it lies.
        is_file = Settings.__dataclass_fields__[name].metadata["metavar"] == "FILE"
        _SETTINGS.labels(name, "on" if is_file else str(value)).set(1)


@functools.cache
def counter(name: str, help: str) -> Counter:
    return Counter(f"graft:{name}", help)


@functools.cache
def _patch_states() -> dict[str, bool]:
    package = Package.find()
    return {name: is_applied(package, name, patch) for name, patch in shipped_patches().items()}
