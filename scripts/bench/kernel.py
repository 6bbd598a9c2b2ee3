"""This command times one kernel or other part alone, on made-up data."""

import argparse
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, validate_call

from graft import emulator
from graft.errors import GraftError
from scripts.bench import inputs
from scripts.bench.inputs import Grid
from scripts.bench.results import Table


class Case(BaseModel, extra="forbid"):
    title: str
    method: str = ""
    kernel: Literal["attention", "mla", "recurrent", "stages", "topk", "streams"]
    loads: Grid[dict[str, Any]] = Field(min_length=1)  # the arguments of the module's `measure`
    ratios: dict[str, str] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has only the flags that all share."""


def measure(args: argparse.Namespace, folder: Path) -> Iterator[Table]:
    cases = inputs.read_cases(Case, args)
    if emulator.needed():
        if names := [name for name, case in cases.items() if case.kernel != "streams"]:
            raise GraftError(f"The case {names[0]!r} needs a GPU, and there is none.")
        os.environ.update(emulator.ENVIRONMENT)
    import torch  # slow to import

    for name, case in cases.items():
        module = importlib.import_module(f"scripts.bench.kernels.{case.kernel}")
        torch.manual_seed(0)
        try:
            with torch.device("cpu" if case.kernel == "streams" else "cuda"):
                rows = [load | validate_call(module.measure)(**load) for load in case.loads]
            table = case.model_dump(include={"title", "method", "ratios"})
            yield Table(name=name, command=f"kernel --cases {name}", rows=rows, **table)
        except ValidationError as error:
            raise GraftError(f"The case {name!r} is not valid. {inputs.faults(error)}") from None
