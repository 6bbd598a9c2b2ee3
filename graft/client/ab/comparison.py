"""Measure two or more configurations, called sides, in alternating rounds."""

import argparse
import asyncio
import contextlib
import datetime
import math
import sys
import uuid
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from graft.client.ab import conclusion, greedy, load, outputs, verdict
from graft.client.ab.replay import BARE_TEMPERATURE, BARE_TOKENS, Replay
from graft.client.ab.sides import Urls
from graft.client.address import without_secrets
from graft.client.api import Api
from graft.control.quoting import cause_of
from graft.errors import GraftError

VERSION = 1
_RECORDED = (
    *("prompts", "rounds", "near_tie", "seed", "rate", "keep_cache", "margin"),
    *("protect_tail", "require_conclusive"),
)


class Rounds:
    def __init__(self, switch: Urls, args: argparse.Namespace) -> None:
        self.switch, self.args = switch, args
        self.loads = [load.Load(rate=rate) for rate in args.rate or ()]
        self.loads = self.loads or [load.Load(users) for users in args.concurrency]
        self.counts = [
            args.requests or max(8, 2 * (each.concurrency or 0), math.ceil(10 * (each.rate or 0)))
            for each in self.loads
        ]
        wanted = (args.rounds + 1) * sum(self.counts)  # the warm-up has requests of its own
        self.replay = Replay(args, wanted)
        print(*self.replay.notes(), sep="\n", file=sys.stderr)

    def run(
        self, names: list[str], rounds: int, with_outputs: bool = False
    ) -> list[dict[str, Any]]:
        """Measure every side in each round. The order alternates, so that slow drift cancels."""
        self.sides: list[dict[str, Any]] = [{"name": without_secrets(name)} for name in names]
        self.outputs: dict[int, list[outputs.Output | GraftError]] = {}
        # On one server, a side must not find the prompts that another has left in the cache.
        self.caches = [uuid.uuid4().hex if self.args.keep_cache else None for _ in names]
        results = []
        with tqdm(total=rounds * len(names) * len(self.loads), unit="run") as bar:
            for round in range(rounds):
                for side in range(len(names))[:: -1 if round % 2 else 1]:
                    name = self.sides[side]["name"][:30]
                    bar.set_description(f"round {round + 1} of {rounds}, {name}")
                    url = self.switch.activate(names[side])
                    visit = asyncio.run(self._visit(url, side, round, with_outputs, bar))
                    self.switch.confirm()
                    results += visit
        return results

    def compare(self, a: str, b: str) -> dict[str, Any]:
        """Measure both sides, and return the results that `report` prints and stores."""
        args, rounds = self.args, self.run([a, b], self.args.rounds, with_outputs=True)
        summary, compared = verdict.summarise(rounds), outputs.compare(*self.outputs.values())
        errors = [
            [error for each in rounds if each["side"] == side for error in each["errors"]] + more
            for side, more in enumerate(compared.pop("errors"))
        ]
        for side, own in zip(self.sides, errors, strict=True):
            if own:  # The stored results keep only the cause, so show the whole message here.
                print(f"The first failure on {side['name']}: {own[0]}", file=sys.stderr)
        for each in rounds:
            each["errors"] = [*map(cause_of, each["errors"])]
        for found in compared["differences"] + compared["unjudged"]:
            request = self.replay.to_compare("")[found["prompt"] - 1]
            found |= {"prompt": request.number, "place": request.place}
        gaps = [each["gap"] for each in compared["differences"]]
        for_bare_prompts = {
            "max_tokens": args.max_tokens or BARE_TOKENS,
            "temperature": args.temperature or BARE_TEMPERATURE,
        }
        results = {
            "version": VERSION,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "kind": self.switch.kind,
            "sides": self.sides,
            "options": {name: getattr(args, name, False) for name in _RECORDED} | for_bare_prompts,
            "replay": self.replay.about(),
            "verdict": verdict.overall(summary),
            "summary": summary,
            "outputs": compared,
            "outputs_agree": all(gap is not None and gap <= args.near_tie for gap in gaps),
            "failed": [len(each) for each in errors],
            "first_errors": [next(map(cause_of, each), None) for each in errors],
            "rounds": rounds,
        }
        return results | {"conclusion": conclusion.of(results)}

    async def _visit(
        self, url: str, side: int, round: int, with_outputs: bool, bar: "tqdm[Any]"
    ) -> list[dict[str, Any]]:
        args, about, results = self.args, self.sides[side], []
        async with Api(url) as api:
            if round == 0:
                about |= {"model": args.model or await api.model(), "settings": {}}
                with contextlib.suppress(GraftError):
                    about["settings"] = (await api.metrics()).settings()
            start = 0  # This load's requests start at this index of the sample.
            for level, count in zip(self.loads, self.counts, strict=True):
                level = replace(level, seed=args.seed + round, cache=self.caches[side])
                errors = []
                if round == 0 or self.switch.restarts:
                    requests = self.replay.take(start, count, about["model"])
                    errors = (await load.measure(api, requests, level))["errors"]
                    if round == 0:
                        _check_warm_up(about, errors, count)
                requests = self.replay.take(start + (round + 1) * count, count, about["model"])
                result = await load.measure(api, requests, level)
                result["errors"] += errors
                which = {"concurrency": level.concurrency, "rate": level.rate}
                results.append({"round": round, "side": side} | which | result)
                start += (args.rounds + 1) * count
                bar.update()
            if with_outputs and round == 0:
                some, users = self.replay.to_compare(about["model"]), min(args.concurrency)
                self.outputs[side] = await greedy.answers(api, some, users, args.max_tokens)
        return results


def _check_warm_up(side: dict[str, Any], errors: list[GraftError], count: int) -> None:
    if len(errors) == count:
        is_unknown = all(words in str(errors[0]) for words in ("model", "does not exist"))
        hint = " --model overrides the requests' own model." * is_unknown
        raise GraftError(f"Every request to {side['name']} failed. {errors[0]}{hint}")
