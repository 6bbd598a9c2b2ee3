"""Read the few of vLLM's flags that graft must look at, without importing vLLM."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from graft.errors import GraftError
from graft.settings import SETTINGS

_MAX_CONFIG_BYTES = 1 << 20
_SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
_SECRETS = ("--api-key", "--hf-token", "--watermark-config")
_FILES = ("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs")
_SHORT = {
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-n": "--nnodes",
}
_NOT_PREFIXES = ("--data-parallel-size",)  # This whole flag is also the start of another.


def name_of(word: str) -> str:
    """Return a word's flag. vLLM reads --a_b as --a-b, and --a-b.key=1 as a part of --a-b."""
    return word.partition("=")[0].partition(".")[0].replace("_", "-")


def is_secret(word: str) -> bool:
    return any(_spells(name_of(word), flag) for flag in _SECRETS)


def _spells(name: str, flag: str) -> bool:
    """Return whether vLLM reads `name` as `flag`. It also takes short forms and prefixes."""
    is_start = name.startswith("--") and len(name) > 2 and name not in _NOT_PREFIXES
    return _SHORT.get(name, name) == flag or (is_start and flag.startswith(name))


def take(words: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Return the last value of a flag that is spelled in full, and the other words."""
    value, others, remaining = None, [], iter(words)
    for word in remaining:
        if word.partition("=")[0] != flag:
            others.append(word)
        elif not (value := word.partition("=")[2] if "=" in word else next(remaining, "")):
            raise GraftError(f"{flag} needs a value.")
    return value, others


def require_json_quotes(words: list[str]) -> None:
    """Refuse JSON that has lost its quotes, as a bare {"a": 1} does in a shell or in compose."""
    for before, word in zip(["", *words], words, strict=False):
        name, value = word.partition("=")[::2] if word.startswith("-") else (before, word)
        is_text = is_secret(name) or "." in name  # the value of --a-b.key need not be JSON
        if name.startswith("-") and not is_text and re.match(r"\[?\{\s*[\w.-]+:", value):
            raise GraftError(
                f"The JSON of {name} has lost its quotes. Put single quotes around it, as in "
                f"""{name} '{{"key": 1}}', and none around the whole of VLLM_ARGS."""
            )


@dataclass(frozen=True)
class VllmFlags:
    values: dict[str, Any]  # by the name as typed; the command line wins over --config
    config: str | None = None  # the path given to --config
    in_config: frozenset[str] = frozenset()

    @classmethod
    def read(cls, words: list[str]) -> "VllmFlags":
        config, words = take(words, "--config")
        saved = _read_config(config) if config else {}
        typed: dict[str, Any] = {}
        for word, following in zip(words, [*words[1:], "-"], strict=False):
            if word.startswith("-"):
                value = True if following.startswith("-") else following
                typed[name_of(word)] = word.partition("=")[2] if "=" in word else value
        return cls(saved | typed, config, frozenset(saved.keys() - typed.keys()))

    def get(self, flag: str) -> Any:
        return next((v for name, v in reversed(self.values.items()) if _spells(name, flag)), None)

    def has(self, flag: str) -> bool:
        return any(_spells(name, flag) for name in self.values)

    def cluster_flag(self) -> str | None:
        """Name the flag that makes this server part of a cluster, whose GPUs may be elsewhere."""
        local, size = self.get("--data-parallel-size-local"), self.get("--data-parallel-size")
        applies = {
            "--data-parallel-size-local": local is not None and str(local) != str(size or 1),
            "--data-parallel-address": self.has("--data-parallel-address"),
            "--data-parallel-rank": self.has("--data-parallel-rank"),
            "--data-parallel-backend": self.get("--data-parallel-backend") == "ray",
            "--distributed-executor-backend": self.get("--distributed-executor-backend") == "ray",
            "--nnodes": str(self.get("--nnodes") or 1) != "1",
            "--headless": self.get("--headless"),
        }
        return next((flag for flag, does in applies.items() if does), None)

    def speculation(self) -> str | None:
        """Name the flag or config key that sets a drafter of vLLM's own."""
        for name in self.values:
            if any(_spells(name, flag) for flag in _SPECULATION):
                return f"{name[2:]} in {self.config}" if name in self.in_config else name
        return None

    def access(self, is_target: bool) -> dict[str, Any]:
        """Return the options needed to read a model's config. Only the target has a revision."""
        names = ["trust_remote_code", "hf_token", *["revision"] * is_target]
        return {name: value for name in names if (value := self.get(name_of(f"--{name}")))}

    def check_files(self) -> None:
        """Check the TLS files now, since vLLM opens them only after the model has loaded."""
        for flag in _FILES:
            if isinstance(path := self.get(flag), str) and not Path(path).is_file():
                raise GraftError(f"{flag} names {path}, which is not a file.")


def _read_config(path: str) -> dict[str, Any]:
    if not path.endswith((".yaml", ".yml")):
        raise GraftError(f"--config needs a file that ends in .yaml or .yml, not {path}.")
    try:
        if Path(path).stat().st_size > _MAX_CONFIG_BYTES:
            raise GraftError(f"it is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
        document = yaml.safe_load(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise GraftError(f"--config cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise GraftError(f"{path} must hold lines such as `port: 8001`.")
    values = {name_of(f"--{key}"): value for key, value in document.items()}
    for name in values:
        if name[2:].replace("-", "_") in SETTINGS:
            raise GraftError(
                f"{path} holds {name[2:]}, but vLLM reads that file and does not know it. Give "
                f"{name} on the command line."
            )
    return values
