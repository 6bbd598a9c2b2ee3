"""Put a comparison's results into sentences."""

import statistics
from typing import Any

from graft.client.ab import conclusion, verdict

_ENOUGH_FOR_P99 = 100  # requests in a round


def of(results: dict[str, Any]) -> list[str]:
    """Return the sentences of the report. The first is its headline."""
    failures = zip("AB", results["failed"], results["first_errors"], strict=True)
    failed = [f"FAILED requests on {side}: {n}. The first: {why}" for side, n, why in failures if n]
    return [
        *_speed(results),
        *_cache(results),
        _output(results),
        *(failed or ["No request failed."]),
    ]


def _speed(results: dict[str, Any]) -> list[str]:
    found = conclusion.of(results)
    lines, margin = [f"Speed: {found['text']}."], f"{found['margin']:g}%"
    if found["unsettled"]:
        remedy = "More rounds would not settle it soon: give more --requests, or a wider --margin."
        if rounds := found["rounds_needed"]:
            remedy = f"About {rounds} rounds would settle it: give --rounds {rounds}."
        lines.append(f"The interval allows both no change and one of over {margin}. {remedy}")
    elif results["verdict"] == verdict.NO_DIFFERENCE:
        lines.append(f"B's speed is within {margin} of A's.")
    for tail in found["worse_tails"]:
        where = f"At {conclusion.unit(results)} {tail['load']:g}"
        label = verdict.TAILS[tail["figure"]]
        lines.append(f"{where}, B has {tail['ratio']:.2f} times A's {label}.")
    fewest = min(each["requests"] for each in results["rounds"])
    if "replay" in results and fewest < _ENOUGH_FOR_P99:
        lines.append(
            f"In a round of {fewest} requests, p99 is near the slowest one. "
            f"For a truer tail, give --requests {_ENOUGH_FOR_P99} or more."
        )
    return lines


def _cache(results: dict[str, Any]) -> list[str]:
    known = [each for each in results["rounds"] if each.get("cache_hits") is not None]
    sides = [[each["cache_hits"] for each in known if each["side"] == side] for side in (0, 1)]
    if not (results["options"].get("keep_cache") and all(sides)):
        return []
    a, b = map(statistics.fmean, sides)
    return [f"The prefix cache held {a:.0%} of the prompts' tokens on A, and {b:.0%} on B."]


def _output(results: dict[str, Any]) -> str:
    outputs = results["outputs"]
    text = f"Output: {outputs['equal']} of {outputs['compared']} greedy answers are equal"
    if count := len(outputs.get("unjudged", ())):
        text += f"; for {count} it is inconclusive, as they part where there are no logprobs"
    if outputs["differences"]:
        text += "; the rest part at near-ties" if results["outputs_agree"] else "; THEY DIFFER"
    return f"{text}."


def difference(found: dict[str, Any], without_gap: str = "no near-tie") -> str:
    a, b = ("ends" if text is None else f"has {text!r}" for text in found["texts"])
    gap = without_gap if found["gap"] is None else f"logprob gap {found['gap']:.3f}"
    prompt = f"Prompt {found['prompt']}" + (f" ({found['place']})" if "place" in found else "")
    after = f", after {found['before']!r}" if found["before"] else ""
    return f"{prompt}, token {found['token']}{after}: A {a}, and B {b} ({gap})."


def unjudged(results: dict[str, Any]) -> list[str]:
    return [difference(each, "no logprobs") for each in results["outputs"].get("unjudged", ())]
