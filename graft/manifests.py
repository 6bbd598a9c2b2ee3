"""What each experiment declares in its manifest.yaml. docs/experiments.md has the format.

An image keeps the manifests of the experiments that it leaves out, as NAME.yaml. So it knows their
flags, and can say which overlay to add.
"""

import functools
import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from graft.errors import GraftError


@dataclass(frozen=True)
class Manifest:
    overlay: str = ""  # the compose file that mounts the experiment
    needs: list[str] = field(default_factory=list)  # other experiments, by folder
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)


@functools.cache
def manifests() -> dict[str, Manifest]:
    """By folder name."""
    paths: dict[str, Path] = {}
    for entry in importlib.import_module("graft.experimental").__path__:
        folder = Path(entry)
        paths |= {path.stem: path for path in folder.glob("*.yaml")}
        paths |= {path.parent.name: path for path in folder.glob("*/manifest.yaml")}
    found = [(name, _read(path)) for name, path in paths.items()]
    # The order of the flags in --help.
    return dict(sorted(found, key=lambda each: (len(each[1].needs), list(each[1].settings))))


def _read(path: Path) -> Manifest:
    try:
        return Manifest(**yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError) as error:
        raise GraftError(f"{path} must hold overlay, needs and settings: {error}") from None
