"""Find each name of vLLM that one of our files or patches uses."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from graft.patcher.fingerprint import fields_of
from graft.patcher.inference import Inference, Opaque, Values, classes
from graft.patcher.overrides import only_wraps, skips_constructor
from graft.patcher.patch import Patch
from graft.patcher.record import EXTENDS, REBUILDS, STANDS_IN, Anchor
from graft.patcher.scopes import Function, Scope, module_name, own_nodes, scope_at, scopes_in
from graft.patcher.sources import Symbol, is_vllm
from graft.patcher.surroundings import lines_of, surroundings

_PATH = r"vllm(?:\.\w+)+"
_COPYING = ("copy", "deepcopy", "replace")
_DECLARATION = re.compile(rf"\b(Mirrors|Uses)\s+(?:#\s+)?`?({_PATH})")


@dataclass
class UseFinder:
    """A finder collects what one of our files uses."""

    inference: Inference
    used: set[Symbol] = field(default_factory=set)
    # We replace or mirror these, so their bodies matter.
    replaced: set[Symbol] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)  # named in full, and not found
    untyped: set[str] = field(default_factory=set)  # attributes whose owner is not known
    roles: set[tuple[Symbol, str]] = field(default_factory=set)
    anchor: tuple[str, Anchor] | None = None  # Only a patch has one, with its file.

    def read_names(self, module: Scope) -> None:
        """Read the imports, dotted paths and declarations, which need no type inference."""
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
        """Read the inserted lines as a part of the function or class that they go into."""
        sources, file = self.inference.sources, f"vllm/{patch.file}"
        module, text = sources.module(module_name(file)), sources.texts.get(file, "")
        if module is None or (lines := lines_of(patch.anchor, text)) is None:
            self.missing.add(f"an anchor in {patch.file}")
            return
        scope, inserted = scope_at(module, lines.start), [*ast.walk(ast.parse(patch.insert))]
        names = {each.id for each in inserted if isinstance(each, ast.Name)}
        reads = sorted(names & scope.bindings.keys() - {"self"})
        self.anchor = file, Anchor(patch.anchor, surroundings(module, lines, reads).hash, reads)
        for each in inserted:
            match each:
                case ast.Name(name) if name != "self":
                    self._use(sources.visible(name, scope))
                case ast.Attribute(ast.Name("graft_hooks")):
                    pass
                case _:
                    self._read(each, scope)
        # A local that only an assertion gives a type is taken to be of one of the file's classes.
        for own in (each for each in scopes_in(module) if each.is_class):
            self._use(Symbol(own, name) for name in self.untyped & own.bindings.keys())
            self.untyped -= own.bindings.keys()

    def guess_untyped(self, known: Iterable[Scope]) -> None:
        """Record each untyped attribute in every known class that has it, to be safe."""
        for scope in known if self.used else ():
            self._use(Symbol(scope, name) for name in self.untyped if name in scope.bindings)

    def _read_class(self, scope: Scope) -> None:
        theirs = [*filter(is_vllm, self.inference.ancestors(scope))]
        role = EXTENDS
        if skips_constructor(scope):
            holders = set().union(*map(self._field_holders, theirs))
            self._use(Symbol(each, "__init__") for each in holders)
            if holders or any("__init__" in each.bindings for each in theirs):
                role = STANDS_IN
        for ancestor in theirs:
            self._use_class(ancestor, role)
        bases = self.inference.relatives(scope)
        for name in scope.bindings:
            overridden = [Symbol(base, name) for base in bases if name in base.bindings]
            self._use(overridden, is_replaced=not only_wraps(scope, name))

    def _read(self, node: ast.AST, scope: Scope) -> None:
        values = self.inference.values
        match node:
            case ast.Attribute(owner, name, context):
                self._use_member(values(owner, scope), name, scope, isinstance(context, ast.Store))
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" as verb), [owner, key, *_]):
                for name in self._strings(key, scope):
                    self._use_member(values(owner, scope), name, scope, verb == "setattr")
            case ast.Call(ast.Name(verb) | ast.Attribute(attr=verb), [owner], keywords) if (
                verb in _COPYING
            ):
                self._use_copy(owner, keywords, scope)
            case ast.Call(ast.Attribute(owner, "_replace" | "replace"), [], keywords):
                self._use_copy(owner, keywords, scope)
            case ast.Call(called):
                for made in classes(values(called, scope)):
                    self._use_constructor(made, node, scope)

    def _strings(self, node: ast.expr, scope: Scope, seen: tuple[str, ...] = ()) -> list[str]:
        """Return the strings that the second argument of getattr or setattr may be."""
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
                self._use_class(owner)  # The class's signature holds its bases.
        if not found and owners != {Opaque.FOREIGN}:
            self.untyped.add(name)

    def _use_constructor(self, made: Scope, call: ast.Call, scope: Scope) -> None:
        ancestors = self.inference.ancestors(made)
        self._use(Symbol(each, "__init__") for each in ancestors if "__init__" in each.bindings)
        holders = self._field_holders(made)
        names = {node.arg for node in call.keywords if node.arg}
        self._use(Symbol(each, name) for each in holders for name in names & each.bindings.keys())
        is_rebuilt = holders and any(
            made in self.inference.values(node.value, scope)
            for argument in [*call.args, *call.keywords]
            for node in ast.walk(argument)
            if isinstance(node, ast.Attribute) and self.inference.members_of(made, node.attr)
        )
        fields = [Symbol(each, "__init__") for each in holders]
        self._use(fields, role=REBUILDS if is_rebuilt else None)

    def _use_copy(self, original: ast.expr, changes: list[ast.keyword], scope: Scope) -> None:
        owners = self.inference.values(original, scope)
        copied = classes(owners)
        for name in filter(None, (keyword.arg for keyword in changes)):
            self._use_member(owners, name, scope)
            copied |= classes({each.scope for each in self.inference.members(owners, name, scope)})
        is_rebuilt = any(
            isinstance(node, ast.Attribute) and ast.dump(node.value) == ast.dump(original)
            for change in changes
            for node in ast.walk(change)
        )
        fields = (Symbol(each, "__init__") for one in copied for each in self._field_holders(one))
        self._use(fields, role=REBUILDS if is_rebuilt else None)

    def _field_holders(self, scope: Scope) -> set[Scope]:
        """Return the class and its ancestors, if their annotations make up its constructor."""
        ancestors = self.inference.ancestors(scope)
        has_own = any("__init__" in each.bindings for each in ancestors)
        return ancestors if not has_own and any(map(fields_of, ancestors)) else set()

    def _use_import(self, source: str, name: str) -> None:
        if source.partition(".")[0] == "vllm":
            found = self.inference.sources.imported(source, name)
            self._use(found)
            if not found:
                self.missing.add(f"{source}.{name}".rstrip("."))
        # A module of ours that cannot be found would hide the classes in it.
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

    def _use_class(self, scope: Scope, role: str | None = None) -> None:
        if scope.parent and isinstance(scope.node, ast.ClassDef):
            self._use([Symbol(scope.parent, scope.node.name)], role=role)

    def _use(
        self, symbols: Iterable[Symbol], is_replaced: bool = False, role: str | None = None
    ) -> None:
        in_vllm = {symbol for symbol in symbols if is_vllm(symbol.scope)}
        self.used |= in_vllm
        if role:
            self.roles |= {(symbol, role) for symbol in in_vllm}
        if is_replaced:
            self.replaced |= in_vllm
            whole = (each for each in in_vllm if classes({*each.scope.inner(each.name)}))
            self.roles |= {(symbol, STANDS_IN) for symbol in whole}
