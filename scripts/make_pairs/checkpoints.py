"""This module writes and reads a model's folder, as vLLM loads it."""

import json
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .drafter import Drafter
from .target import Target

Model = TypeVar("Model", Target, Drafter)


def save(model: Target | Drafter, folder: Path) -> None:
    prefix = "model." if isinstance(model, Target) else ""
    weights = {prefix + name: weight for name, weight in model.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config, indent=2) + "\n")


def load(kind: type[Model], folder: Path) -> Model:
    """The model is in float32, and frozen."""
    model = kind(json.loads((folder / "config.json").read_text()))
    model.load_state_dict(read_weights(folder))
    return model.requires_grad_(False)


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    rounded = {name: weight.bfloat16().contiguous().cpu() for name, weight in weights.items()}
    with torch.device("cpu"):
        save_file(rounded, path, {"format": "pt"})


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The weights are in float32, on torch's default device."""
    with torch.device("cpu"):
        weights = load_file(folder / "model.safetensors")
    like = torch.empty(0, dtype=torch.float32)
    return {name.removeprefix("model."): weight.to(like) for name, weight in weights.items()}
