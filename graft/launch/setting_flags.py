"""Parse graft's own flags, in every spelling that vLLM allows for its flags."""

import argparse

from graft.launch.vllm_flags import name_of
from graft.settings import SETTINGS, SWITCH_WORDS, flag


def add_settings(parser: argparse.ArgumentParser) -> None:
    for name, setting in SETTINGS.items():
        help = setting.help.replace("%", "%%")  # argparse formats it.
        if setting.metavar:
            parser.add_argument(flag(name), metavar=setting.metavar, help=help)
        else:
            parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=help)


def respelled(words: list[str]) -> list[str]:
    """Spell graft's flags as argparse needs: with no underscore, and no value after a switch."""
    takes_value = {flag(name): bool(setting.metavar) for name, setting in SETTINGS.items()}
    result: list[str] = []
    for word in words:
        name, (_, equals, value) = name_of(word), word.partition("=")
        if takes_value.get(name) is False and value.lower() in SWITCH_WORDS:
            result.append(_switched(name, value))
        elif result and takes_value.get(result[-1]) is False and word.lower() in SWITCH_WORDS:
            result[-1] = _switched(result[-1], word)
        elif name.replace("--no-", "--") in takes_value:
            result.append(name + equals + value)
        else:
            result.append(word)
    return result


def _switched(switch: str, word: str) -> str:
    return switch if SWITCH_WORDS[word.lower()] else f"--no-{switch[2:]}"
