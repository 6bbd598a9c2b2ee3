"""This module writes and reads a model's folder, as vLLM loads it."""

import json
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file, save_file

from .drafter import Drafter
from .target import Target

Model = TypeVar("Model", Target, Drafter)


def save(model: Target | Drafter, folder: Path) -> None:
    prefix = "model." if isinstance(model, Target) else ""
    weights = {prefix + name: weight.bfloat16() for name, weight in model.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config, indent=2) + "\n")


def load(kind: type[Model], folder: Path) -> Model:
    """In float32, and frozen."""
    model = kind(json.loads((folder / "config.json").read_text()))
    weights = load_file(folder / "model.safetensors")
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights.items()})
    return model.requires_grad_(False)
