"""Find the modules of graft and of vLLM by name, and follow imports between them."""

import ast
from pathlib import Path
from typing import NamedTuple

from graft.errors import GraftError
from graft.patcher.fingerprint import MODULE
from graft.patcher.package import Package, encode
from graft.patcher.scopes import Scope, module_name

# Each of these folders of the repository is imported as this package.
_FOLDERS = {"graft": "graft", "experimental": "graft/experimental"}


class Symbol(NamedTuple):
    scope: Scope
    name: str  # MODULE for the scope itself


def is_vllm(scope: Scope) -> bool:
    return scope.file.startswith("vllm/")


class Sources:
    def __init__(self, repository: Path, package: Package) -> None:
        self.package = package
        self.texts: dict[str, str] = {}  # by a scope's file
        self.ours: dict[str, Scope] = {}  # by the path from the repository's root
        self._modules: dict[str, Scope | None] = {}
        for folder, imported_as in _FOLDERS.items():
            for path in sorted((repository / folder).rglob("*.py")):
                inside = path.relative_to(repository / folder).as_posix()
                scope = self._parse(
                    f"{imported_as}/{inside}", path.read_text("utf-8", "surrogateescape")
                )
                self.ours[f"{folder}/{inside}"] = self._modules[module_name(scope.file)] = scope

    def module(self, name: str) -> Scope | None:
        """Return None if there is no such module, or it is another library's."""
        if name not in self._modules:
            top, *parts = name.split(".")
            self._modules[name] = self._read_vllm(parts) if top == "vllm" else None
        return self._modules[name]

    def follow(self, module: Scope, name: str, seen: tuple[Symbol, ...] = ()) -> list[Symbol]:
        """Return a module's name, if it has it, and then each name that it is imported from."""
        symbol = Symbol(module, name)
        if name in module.bindings and symbol not in seen:
            imports = (binding.imported for binding in module.bindings[name] if binding.imported)
            origins = (self.imported(*each, (*seen, symbol)) for each in imports)
            return [symbol, *(each for origin in origins for each in origin)]
        if submodule := self.module(f"{module_name(module.file)}.{name}"):
            return [Symbol(submodule, MODULE)]
        for star in module.bindings.get("*", ()) if symbol not in seen else ():
            if star.imported and (found := self.imported(star.imported[0], name, (*seen, symbol))):
                return [Symbol(module, "*"), *found]
        return []

    def imported(self, source: str, name: str, seen: tuple[Symbol, ...] = ()) -> list[Symbol]:
        """Return what `from source import name` passes through. No name means `import source`."""
        if (module := self.module(source)) is None:
            return []
        return self.follow(module, name, seen) if name else [Symbol(module, MODULE)]

    def visible(self, name: str, scope: Scope) -> list[Symbol]:
        """Resolve a bare name inside the scope."""
        outer = scope
        while outer.parent:
            if name in outer.bindings and not outer.is_class:
                return [Symbol(outer, name)]
            outer = outer.parent
        if name in outer.bindings or "*" in outer.bindings:
            return self.follow(outer, name)
        return [Symbol(scope, name)] if name in scope.bindings else []

    def _read_vllm(self, parts: list[str]) -> Scope | None:
        package_file = "/".join([*parts, "__init__.py"])
        for file in (package_file, f"{'/'.join(parts)}.py"):
            if self.package.has(file):
                return self._parse(f"vllm/{file}", self.package.original(file))
        if self.package.root.joinpath(*parts).is_dir():  # a package with no __init__.py
            return Scope(ast.Module([], []), f"vllm/{package_file}")
        return None

    def _parse(self, file: str, text: str) -> Scope:
        self.texts[file] = text
        try:
            return Scope(ast.parse(encode(text)), file)
        except (SyntaxError, ValueError) as error:
            raise GraftError(f"{file} does not compile: {error}") from None
