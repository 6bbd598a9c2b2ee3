"""Read a refusal as its user would, and make the commands that it advises."""

import re

_FLAG = r"--[a-z][a-z-]+"
_ADDS = re.compile(
    rf"\b(?:[Gg]ive|Use) ({_FLAG}(?: (?:{_FLAG}|\d+|auto|path|best-first|b?float16|fp8\w*))*)"
)
_DROPS = re.compile(rf"\b(?:[Ll]eave out|Serve without) ({_FLAG})")
_NAMES = re.compile(rf"work with [^.]*?({_FLAG})[^.]*\. Serve without that")


def advised(words, refusal):
    """Return the command for each remedy. A model's drafter is its folder + `-drafter`."""
    commands = {}
    for match in _ADDS.finditer(refusal):
        drafter = [f"{words[0]}-drafter"] if match[1] == "--drafter" else []
        kept = _without(words, match[1].replace("--no-", "--")) if "--no-" in match[1] else words
        commands[match[0]] = [*kept, *match[1].split(), *drafter]
    for match in (*_DROPS.finditer(refusal), *_NAMES.finditer(refusal)):
        commands[f"without {match[1]}"] = _without(words, match[1])
    return commands


def _without(words, flag):
    start = words.index(flag)
    has_value = start + 1 < len(words) and not words[start + 1].startswith("-")
    return words[:start] + words[start + 1 + has_value :]
