"""Finds each name of vLLM that one of our files or patches uses."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from graft.patcher.fingerprint import fields_of
from graft.patcher.inference import Inference, Other, Values, classes
from graft.patcher.patch import Patch
from graft.patcher.scopes import Function, Scope, module_name, own_nodes, scope_at, scopes_in
from graft.patcher.sources import Symbol, is_vllm

_PATH = r"vllm(?:\.\w+)+"
_DECLARATION = re.compile(rf"\b(Mirrors|Uses)\s+(?:#\s+)?`?({_PATH})")


@dataclass
class User:
    """One of our files, and what it uses."""

    inference: Inference
    used: set[Symbol] = field(default_factory=set)
    replaced: set[Symbol] = field(default_factory=set)  # or mirrored: their bodies matter too
    missing: set[str] = field(default_factory=set)  # named in full, and not found
    untyped: set[str] = field(default_factory=set)  # attributes whose owner is not known

    def read_names(self, module: Scope) -> None:
        """The imports, dotted paths and declarations, which need no types."""
        sources = self.inference.sources
        for verb, path in _DECLARATION.findall(sources.texts[module.file]):
            self._use_path(path, is_replaced=verb == "Mirrors")
        for node in ast.walk(module.node):
            match node:
                case ast.Import(aliases):
                    for alias in aliases:
                        self._use_import(alias.name, "")
                case ast.ImportFrom(names=aliases):
                    for alias in aliases:
                        self._use_import(module.source_of(node), alias.name)
                case ast.Constant(str(text)) | ast.keyword(str(text)) if text.startswith("VLLM_"):
                    self._use(sources.imported("vllm.envs", text))
                # Not every such string is a path: loggers have names of this form too.
                case ast.Constant(str(text)) if re.fullmatch(_PATH, text):
                    if sources.imported("vllm", text.split(".")[1]):
                        self._use_path(text)

    def read_code(self, module: Scope) -> None:
        for scope in scopes_in(module):
            if scope.is_class:
                self._read_class(scope)
            for node in own_nodes(scope.node):
                self._read(node, scope)

    def read_patch(self, patch: Patch) -> None:
        """The inserted lines, as a part of the function or class that they go into."""
        sources, file = self.inference.sources, f"vllm/{patch.file}"
        module, text = sources.module(module_name(file)), sources.texts.get(file, "")
        if module is None or len(starts := replace(patch, where="before").offsets(text)) != 1:
            self.missing.add(f"an anchor in {patch.file}")
            return
        scope = scope_at(module, text.count("\n", 0, starts[0]) + 1)
        for each in ast.walk(ast.parse(patch.insert)):
            match each:
                case ast.Name(name) if name != "self":
                    self._use(sources.visible(name, scope))
                case ast.Attribute(ast.Name("graft_hooks")):
                    pass
                case _:
                    self._read(each, scope)

    def guess_untyped(self, known: Iterable[Scope]) -> None:
        """Better to watch a name in the wrong class than in none."""
        for scope in known if self.used else ():
            self._use(Symbol(scope, name) for name in self.untyped if name in scope.bindings)

    def _read_class(self, scope: Scope) -> None:
        for ancestor in self.inference.ancestors(scope):
            self._use_class(ancestor)
        bases = self.inference.relatives(scope)
        for name in scope.bindings:
            self._use([Symbol(base, name) for base in bases if name in base.bindings], True)

    def _read(self, node: ast.AST, scope: Scope) -> None:
        values = self.inference.values
        match node:
            case ast.Attribute(owner, name, context):
                self._use_member(values(owner, scope), name, scope, isinstance(context, ast.Store))
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" as verb), [owner, key, *_]):
                for name in self._strings(key, scope):
                    self._use_member(values(owner, scope), name, scope, verb == "setattr")
            case ast.Call(ast.Name("replace") | ast.Attribute(attr="replace"), [owner], keywords):
                for name in filter(None, (keyword.arg for keyword in keywords)):
                    self._use_member(values(owner, scope), name, scope)
            case ast.Call(called, _, keywords):
                for made in classes(values(called, scope)):
                    self._use_constructor(made, [each.arg for each in keywords if each.arg])

    def _strings(self, node: ast.expr, scope: Scope, seen: tuple[str, ...] = ()) -> list[str]:
        """What the second argument of getattr or setattr may be."""
        match node:
            case ast.Constant(str(text)):
                return [text]
            case ast.Attribute(owner, "__name__"):
                found = self.inference.values(owner, scope)
                nodes = (each.node for each in found if isinstance(each, Scope))
                return [each.name for each in nodes if isinstance(each, Function)]
            case ast.Tuple(parts) | ast.List(parts):
                return [text for part in parts for text in self._strings(part, scope, seen)]
            case ast.Name(name) if name not in seen:
                return [
                    text
                    for owner, _ in self.inference.sources.visible(name, scope)
                    for binding in owner.bindings.get(name, ())
                    if binding.value
                    for text in self._strings(binding.value, binding.scope, (*seen, name))
                ]
        return []

    def _use_member(self, owners: Values, name: str, scope: Scope, is_set: bool = False) -> None:
        found = self.inference.members(owners, name, scope)
        self._use(found, is_set)
        for owner in classes(owners):
            if name not in owner.bindings and any(is_vllm(each.scope) for each in found):
                self._use_class(owner)  # whose signature holds its bases
        if not found and owners != {Other.FOREIGN}:
            self.untyped.add(name)

    def _use_constructor(self, made: Scope, keywords: list[str]) -> None:
        ancestors = self.inference.ancestors(made)
        with_init = [each for each in ancestors if "__init__" in each.bindings]
        self._use(Symbol(each, "__init__") for each in with_init or filter(fields_of, ancestors))
        for each in () if with_init else ancestors:
            self._use(Symbol(each, name) for name in keywords if name in each.bindings)

    def _use_import(self, source: str, name: str) -> None:
        if source.partition(".")[0] == "vllm":
            found = self.inference.sources.imported(source, name)
            self._use(found)
            if not found:
                self.missing.add(f"{source}.{name}".rstrip("."))
        # An earlier name of one of our modules would hide the classes in it.
        elif re.match(r"graft\.(?!patches\b)", source) and not self.inference.sources.module(
            source
        ):
            self.missing.add(source)

    def _use_path(self, path: str, is_replaced: bool = False) -> None:
        found = self.inference.sources.imported("vllm", "")
        for name in path.split(".")[1:]:
            owners = self.inference.of_symbols(found)
            found = [each for owner in owners for each in self.inference.members_of(owner, name)]
        if not found:
            self.missing.add(path)
        self._use(found, is_replaced)

    def _use_class(self, scope: Scope) -> None:
        if scope.parent and isinstance(scope.node, ast.ClassDef):
            self._use([Symbol(scope.parent, scope.node.name)])

    def _use(self, symbols: Iterable[Symbol], is_replaced: bool = False) -> None:
        in_vllm = {symbol for symbol in symbols if is_vllm(symbol.scope)}
        self.used |= in_vllm
        if is_replaced:
            self.replaced |= in_vllm
