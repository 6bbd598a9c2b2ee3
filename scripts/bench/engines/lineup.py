"""This module describes the engines that a case compares, and starts them."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from graft import cli, emulator
from graft.errors import GraftError
from graft.launch.drafter import speculative_config
from graft.settings import variable
from scripts.bench import inputs
from scripts.bench.engines.process import EngineProcess
from scripts.bench.results import Row, Table
from scripts.lib.stock import stock_environment


class Engine(BaseModel, extra="forbid"):
    graft: dict[str, str | int | float] | None = None  # graft's settings. Without them it is stock.
    chain: dict[str, Any] | None = {}  # changes to the drafter's speculative config; None for none
    speculation: dict[str, Any] | None = None  # a whole speculative config, in place of that
    llm: dict[str, Any] = {}  # arguments for vllm.LLM
    controls: list[str] = []  # words for `graft ctl`. Each gives a column, in place of its name.

    @model_validator(mode="after")
    def _takes_its_controls(self) -> Self:
        if self.controls and not self.graft:
            raise ValueError("controls need `graft` settings, since stock vLLM takes none")
        return self


class Comparison(BaseModel, extra="forbid"):
    """It holds what the cases of `step` and `acceptance` share. A case gives one table."""

    title: str
    method: str = ""
    depth: PositiveInt | None = None
    llm: dict[str, Any] = {}
    engines: dict[str, Engine] = Field(min_length=1)
    ratios: dict[str, str] | None = None  # by default, every column is divided by the first

    @property
    def columns(self) -> list[str]:
        return [each for name, engine in self.engines.items() for each in engine.controls or [name]]

    @model_validator(mode="after")
    def _names_its_columns(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("two engines or controls have the same name")
        if unknown := {*(self.ratios or {}), *(self.ratios or {}).values()} - {*self.columns}:
            raise ValueError(f"a ratio names {min(unknown)!r}, which is no engine or control")
        return self

    def table(self, args: argparse.Namespace, name: str, rows: list[Row], weights: str) -> Table:
        """`weights` describes the case's own pair."""
        first, *others = columns = [each for each in self.columns if any(each in r for r in rows)]
        ratios = dict.fromkeys(others, first) if self.ratios is None else self.ratios
        return Table(
            name=name,
            title=self.title,
            method=self.method if args.model else f"{weights} {self.method}",
            command=f"{args.command} --cases {name}" + inputs.PAIR_FLAGS * bool(args.model),
            ratios={top: bottom for top, bottom in ratios.items() if {top, bottom} <= {*columns}},
            rows=rows,
        )


class Column(NamedTuple):
    name: str
    engine: EngineProcess
    control: Path | None  # the file to write the name to

    def select(self) -> EngineProcess:
        """It returns once the engine runs with this column's control."""
        if self.control:
            words = ["ctl", "--control", str(self.control), "--wait", "60", *self.name.split()]
            with redirect_stdout(None):
                if cli.main(words):
                    raise GraftError(f"The engine did not take the control {self.name!r}.")
        return self.engine


class Lineup:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        inputs.check_pair(args)
        self.args, self.folder, self.stock = args, folder, stock_environment(folder)
        self.started = 0

    @contextmanager
    def running(
        self, case: Comparison, names: list[str], drafter: str | None, arguments: dict[str, Any]
    ) -> Iterator[list[Column]]:
        """It starts those engines side by side, with `arguments` for vllm.LLM."""
        with ExitStack() as stack:
            columns = []
            for name in names:
                engine, self.started = case.engines[name], self.started + 1
                control = self.folder / f"control-{self.started}.yaml" if engine.controls else None
                own = arguments | engine.llm
                if engine.speculation:
                    own["speculative_config"] = engine.speculation
                elif drafter and engine.chain is not None:
                    chain = speculative_config(own["model"], drafter, self.args.depth or case.depth)
                    own["speculative_config"] = chain | engine.chain
                log = self.args.out / f"{self.args.command}-{name}.log".replace(" ", "-")
                process = EngineProcess(own, self._variables(engine, control), log)
                stack.enter_context(closing(process))
                columns += [Column(each, process, control) for each in engine.controls or [name]]
            for column in columns:
                column.engine.ask("wait")
            yield columns

    def _variables(self, engine: Engine, control: Path | None) -> dict[str, str]:
        settings = {**(engine.graft or {}), **({"control": control} if control else {})}
        own = {variable(name): str(value) for name, value in settings.items()}
        emulation = emulator.ENVIRONMENT if emulator.needed() else {}
        return (self.stock if engine.graft is None else own) | emulation
