"""Measures two or more configurations, called sides, in alternating rounds."""

import argparse
import asyncio
import contextlib
import datetime
from typing import Any

from tqdm import tqdm

from graft.client import prompts
from graft.client.ab import load, outputs, verdict
from graft.client.ab.sides import Urls
from graft.client.api import Api
from graft.client.prompts.request import Request
from graft.errors import GraftError

VERSION = 1
_MOST_COMPARED = 64  # prompts


class Rounds:
    def __init__(self, switch: Urls, args: argparse.Namespace) -> None:
        self.switch, self.args = switch, args
        self.prompts = [each for source in args.prompts for each in prompts.load(source)]

    def run(
        self, names: list[str], rounds: int, with_outputs: bool = False
    ) -> list[dict[str, Any]]:
        """Measure every side in each round. The order alternates, so that slow drift cancels."""
        self.sides: list[dict[str, Any]] = [{"name": name} for name in names]
        self.outputs: dict[int, list[outputs.Output | GraftError]] = {}
        results = []
        with tqdm(total=rounds * len(names) * len(self.args.concurrency), unit="run") as bar:
            for round in range(rounds):
                for side in range(len(names))[:: -1 if round % 2 else 1]:
                    bar.set_description(f"round {round + 1} of {rounds}, {names[side][:30]}")
                    url = self.switch.activate(names[side])
                    results += asyncio.run(self._visit(url, side, round, with_outputs, bar))
        return results

    def compare(self, a: str, b: str) -> dict[str, Any]:
        """The results, as ab.json holds them."""
        rounds = self.run([a, b], self.args.rounds, with_outputs=True)
        summary, compared = verdict.summarise(rounds), outputs.compare(*self.outputs.values())
        errors = [
            [error for each in rounds if each["side"] == side for error in each["errors"]] + more
            for side, more in enumerate(compared.pop("errors"))
        ]
        gaps = [each["gap"] for each in compared["differences"]]
        options = ("prompts", "rounds", "max_tokens", "temperature", "near_tie")
        return {
            "version": VERSION,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "kind": self.switch.kind,
            "sides": self.sides,
            "options": {name: getattr(self.args, name) for name in options},
            "verdict": verdict.overall(summary),
            "summary": summary,
            "outputs": compared,
            "outputs_agree": all(gap is not None and gap <= self.args.near_tie for gap in gaps),
            "failed": [len(each) for each in errors],
            "first_errors": [next(iter(each), None) for each in errors],
            "rounds": rounds,
        }

    async def _visit(
        self, url: str, side: int, round: int, with_outputs: bool, bar: "tqdm[Any]"
    ) -> list[dict[str, Any]]:
        args, about, results = self.args, self.sides[side], []
        async with Api(url) as api:
            if round == 0:
                about |= {"model": args.model or await api.model(), "settings": {}}
                with contextlib.suppress(GraftError):
                    about["settings"] = (await api.metrics()).settings()
            options = {"model": about["model"], "max_tokens": args.max_tokens}
            for level in args.concurrency:
                count = args.requests or max(8, 2 * level)
                requests = [
                    Request.of(
                        self.prompts[number % len(self.prompts)],
                        options | {"temperature": args.temperature, "seed": number},
                    )
                    for number in range(round * count, (round + 1) * count)
                ]
                errors = []
                if round == 0 or self.switch.restarts:
                    errors = (await load.measure(api, requests, load.Load(level)))["errors"]
                    if round == 0 and len(errors) == count:
                        raise GraftError(f"Every request to {about['name']} failed. {errors[0]}")
                result = await load.measure(api, requests, load.Load(level))
                result["errors"] += errors
                results.append({"round": round, "side": side, "concurrency": level} | result)
                bar.update()
            if with_outputs and round == 0:
                some = self.prompts[:_MOST_COMPARED]
                level = min(args.concurrency)
                self.outputs[side] = await outputs.greedy_outputs(api, some, options, level)
        return results
