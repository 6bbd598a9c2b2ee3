"""Each of graft's settings is a flag of `graft serve` and a GRAFT_* variable. The flag wins.

An experiment's settings come from its manifest.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import Any

from graft.errors import GraftError
from graft.manifests import manifests, require_relations

MAX_NODES = 255
NODE_SIZES = (0, 1, 3, 7, 15, 31, 63, 127)  # --nodes auto chooses among these.
CHAIN = "chain"  # The control file takes this in place of a number of nodes.
DEFAULT_UNCUT_EVERY = 4
SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass
class Setting:
    """This declares one setting, with the keys that a manifest gives it."""

    help: str
    metavar: str = ""  # An on/off switch has none.
    choices: Sequence[str] = ()
    whole: Sequence[int] = ()
    probability: bool = False
    auto: bool = False
    needs: str = ""
    replaces: str = ""

    def __post_init__(self) -> None:
        is_number = self.whole or self.probability
        self.metavar = self.metavar or "|".join(self.choices) or ("N" if is_number else "")

    @property
    def expected(self) -> str:
        """Describe the values that the setting takes, for an error message."""
        if self.choices:
            values = " or ".join(self.choices)
        elif self.whole:
            values = "a whole number from {} to {}".format(*self.whole)
        else:
            values = "a number from 0 to 1" if self.probability else "1 or 0"
        return f"{values}, or auto" if self.auto else values

    def parse(self, text: str) -> str | float | None:
        """Return None if the text is not one of the setting's values."""
        word = text.lower()
        if self.auto and word == "auto":
            return word
        if self.choices:
            return word if word in self.choices else None
        if self.whole:
            least, most = self.whole
            is_whole = text.isdecimal() and len(text) < 10
            return int(text) if is_whole and least <= int(text) <= most else None
        if self.probability:
            # The pattern is stricter than float(), which would take a half-written "0.".
            is_number = re.fullmatch(r"\d*\.?\d+(e-?\d+)?", word)
            return float(text) if is_number and float(text) <= 1 else None
        return text if self.metavar else SWITCH_WORDS.get(word)


def _field(help: str, **keys: Any) -> Any:
    return field(default=None, metadata=vars(Setting(help, **keys)))


_ExperimentSettings: Any = make_dataclass(
    "_ExperimentSettings",
    [
        (name, Any, _field(**keys))
        for manifest in manifests().values()
        for name, keys in manifest.settings.items()
    ],
    frozen=True,
    kw_only=True,
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"GRAFT_{name.upper()}"


@dataclass(frozen=True, kw_only=True)
class Settings(_ExperimentSettings):
    """The settings have one field each, which is None if it was not given."""

    drafter: str | None = _field("the model that drafts tokens", metavar="MODEL")
    depth: int | None = _field(
        "tokens drafted ahead (default: from the drafter's config)",
        metavar="K",
        whole=(1, MAX_NODES),
        needs="drafter",
    )
    control: str | None = _field("a file that changes settings while serving", metavar="FILE")
    stable_topk: bool | None = _field("make sparse attention repeatable (default: on in the image)")

    @classmethod
    def read(
        cls,
        flags: Mapping[str, object] | None = None,
        environ: Mapping[str, str] = os.environ,
        defaults: Mapping[str, str] | None = None,
    ) -> "Settings":
        """Parse flags, by setting name, over the environment, over default variables.

        A blank value is no value.
        """
        values: dict[str, Any] = {}
        given = {name: text for name, text in (flags or {}).items() if text is not None}
        by_flag, overruled = {flag(name): text for name, text in given.items()}, set(given)
        for texts, spelled in ((by_flag, flag), (environ, variable), (defaults or {}, variable)):
            layer = {
                name: cls.parse(name, text, spelled(name))
                for name in SETTINGS
                if (spelled is flag or name not in overruled)
                and (text := str(texts.get(spelled(name), "")).strip())
            }
            values = cls._layered(values, layer, spelled)
            overruled |= set(layer)

        for name, setting in SETTINGS.items():
            if name in values and (needs := setting.needs) and needs not in values:
                raise GraftError(
                    f"{flag(name)} ({variable(name)}) does nothing without "
                    f"{flag(needs)} ({variable(needs)}). Set both or neither."
                )
        return cls(**values)

    @classmethod
    def _layered(
        cls, upper: dict[str, Any], lower: dict[str, Any], spelled: Callable[[str], str]
    ) -> dict[str, Any]:
        """Lay `upper` over `lower`, also where one setting replaces another.

        Two such settings in the same layer are an error.
        """
        values = lower | upper
        for name, setting in SETTINGS.items():
            if name in values and values.get(other := setting.replaces):
                if name in upper:
                    values[other] = cls.parse(other, "0", other)
                elif other in upper:
                    del values[name]
                else:
                    raise GraftError(
                        f"{spelled(name)} would leave {spelled(other)} {values[other]} unused. "
                        f"Set {spelled(other)} to 0, or leave out {spelled(name)}."
                    )
        return values

    @classmethod
    def parse(cls, name: str, text: str, source: str) -> Any:
        """Parse one setting's value. An error names `source` as its origin."""
        if (value := SETTINGS[name].parse(text)) is None:
            raise GraftError(f"{source} must be {SETTINGS[name].expected}, not {text[:40]!r}.")
        return value

    def with_values(self, **values: object) -> "Settings":
        """Return a copy with these values, which may be of an experiment's settings."""
        return replace(self, **values)  # type: ignore[arg-type]

    def given(self) -> dict[str, Any]:
        """Return the settings that have a value, without those that are switched off."""
        values = vars(self).items()
        return {name: value for name, value in values if value is not None and value is not False}


SETTINGS = {each.name: Setting(**each.metadata) for each in fields(Settings)}
require_relations(SETTINGS)
