"""This module reads what the user gives: files of cases, and the flags that commands share."""

import argparse
import itertools
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from graft.errors import GraftError
from graft.paths import require_model

FOLDER = Path(__file__).parent / "cases"
PAIR_FLAGS = " --model MODEL --drafter DRAFTER"
Value = TypeVar("Value")


def _expand(grids: Any) -> Any:
    if not (isinstance(grids, list) and all(isinstance(each, dict) for each in grids)):
        return grids
    return [
        dict(zip(grid, values, strict=True))
        for grid in grids
        for values in itertools.product(*(v if isinstance(v, list) else [v] for v in grid.values()))
    ]


# An entry whose fields hold lists stands for every combination of their values.
Grid = Annotated[list[Value], BeforeValidator(_expand)]


def validated(kind: type[Value], content: Any, source: object) -> Value:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise GraftError(f"{source} is not valid. {faults(error)}") from None


def faults(error: ValidationError) -> str:
    places = [".".join(map(str, each["loc"])) or "the whole" for each in error.errors()]
    return " ".join(
        f"{at}: {each['msg']}." for at, each in zip(places, error.errors(), strict=True)
    )


def read_cases(
    kind: type[Value], args: argparse.Namespace, every: bool = False
) -> dict[str, Value]:
    """Without --cases, the result holds the file's first case, or with `every` all of them."""
    path = args.file or FOLDER / f"{args.command}.yaml"
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise GraftError(f"The cases in {path} cannot be read: {error}") from None
    cases = validated(dict[str, kind], content, path)  # type: ignore[valid-type]
    if not cases:
        raise GraftError(f"{path} has no cases.")
    names = args.cases or list(cases)[: None if every else 1]
    if unknown := [name for name in names if name not in cases]:
        raise GraftError(f"{path} has no case {unknown[0]!r}. It has {', '.join(cases)}.")
    return {name: cases[name] for name in names}


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def add_pair(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument("--model", required=required, help="a Hugging Face name or a folder")
    parser.add_argument("--drafter", required=required, help="likewise")
    parser.add_argument("--depth", type=count, help="drafts in the chain")


def check_pair(args: argparse.Namespace) -> None:
    if bool(args.model) != bool(args.drafter):
        raise GraftError("Give both --model and --drafter, or neither.")
    if args.model:
        require_model(args.model, "The model")
        require_model(args.drafter, "The drafter")
