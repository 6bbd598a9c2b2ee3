"""Keeps a module importable under the name that an earlier release gave it."""

import importlib
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Moved(MetaPathFinder, Loader):
    def __init__(self, package: str, names: Mapping[str, str | tuple[str, ...]]) -> None:
        self.package, self.names = package, {f"{package}.{old}": new for old, new in names.items()}

    def find_spec(self, name: str, *unused: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.names else None

    def exec_module(self, module: ModuleType) -> None:
        new = self.names[module.__name__]
        if isinstance(new, str):
            # The very same module, so that what a program sets on it takes effect.
            sys.modules[module.__name__] = importlib.import_module(f".{new}", self.package)
            return
        module.__path__ = []
        for part in new:
            members = vars(importlib.import_module(f".{part}", self.package))
            vars(module).update({k: v for k, v in members.items() if not k.startswith("__")})


def keep_names(package: str, names: Mapping[str, str | tuple[str, ...]]) -> None:
    """`names` gives the present name for each earlier one, both inside the package.

    A module that was split has a tuple of its parts, and a package that was dissolved has none.
    """
    sys.meta_path.insert(0, _Moved(package, names))
