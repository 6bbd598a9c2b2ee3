"""Infer which modules, classes and functions an expression may stand for.

The analysis is flow-insensitive and over-approximates. A class stands for its instances and known
subclasses too, a container for what it holds, and a name for all that is ever assigned to it.
"""

import ast
import builtins
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial

from graft.patcher.fingerprint import MODULE
from graft.patcher.scopes import Binding, Definition, Function, Scope
from graft.patcher.sources import Sources, Symbol


class Opaque(Enum):
    FOREIGN = "of Python or another library"
    UNKNOWN = "could be anything"


Values = set[Scope | Opaque]
_UNTYPED = {"Any", "object", "Module", "Callable", "getattr", "vars", "map", "import_module"}
_HF_CONFIGS = {"hf_config", "hf_text_config"}  # their keys come from config.json
_RETURN_AN_ARGUMENT = {"copy", "deepcopy", "replace", "cast", "type", "next", "iter", "filter"}
_RETURN_AN_ARGUMENT |= {"list", "tuple", "set", "dict", "sorted", "reversed", "zip", "enumerate"}
_RETURN_AN_ARGUMENT |= {"min", "max", "ModuleList"}
_RETURN_AN_ITEM = {"items", "keys", "values", "get", "pop", "popitem", "setdefault", "copy"}


class Inference:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.subclasses: dict[Scope, set[Scope]] = {}
        # An object of unknown type may belong to any class that its module names.
        self.candidates: dict[Scope, set[Scope]] = {}
        self._known: dict[object, Values] = {}

    def add_class(self, scope: Scope) -> None:
        for ancestor in self.ancestors(scope):
            self.subclasses.setdefault(ancestor, set()).add(scope)

    def forget(self) -> None:
        """Clear the cache, since new classes may change earlier answers."""
        self._known.clear()

    def ancestors(self, scope: Scope) -> set[Scope]:
        """Return the class and all of its bases."""

        def find() -> Values:
            assert isinstance(scope.node, ast.ClassDef) and scope.parent
            bases = [
                each.value if isinstance(each, ast.Subscript) else each for each in scope.node.bases
            ]
            parents = classes(self._all(bases, scope.parent))
            return {scope, *(each for parent in parents for each in self.ancestors(parent))}

        return classes(self._memoized(scope, find))

    def relatives(self, scope: Scope) -> set[Scope]:
        """Return every class that an instance of this one may take an attribute from."""
        return set().union(*map(self.ancestors, {scope, *self.subclasses.get(scope, ())}))

    def members_of(self, owner: Scope | Opaque, name: str) -> list[Symbol]:
        if isinstance(owner, Opaque) or isinstance(owner.node, Function):
            return []
        if owner.is_class:
            return [Symbol(each, name) for each in self.relatives(owner) if name in each.bindings]
        return self.sources.follow(owner, name)

    def members(self, owners: Values, name: str, reader: Scope) -> list[Symbol]:
        """Return each definition of the attribute, for a receiver that is one of `owners`."""
        found = [each for owner in owners for each in self.members_of(owner, name)]
        if Opaque.UNKNOWN in owners or (not found and owners != {Opaque.FOREIGN}):
            guesses = self.candidates.get(reader.module, ())
            found += [each for guess in guesses for each in self.members_of(guess, name)]
        return found

    def values(self, node: ast.AST | None, scope: Scope) -> Values:
        match node:
            case None | ast.Constant(None):
                return set()
            case ast.Name(name):
                return self._of_name(name, scope)
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]
            ):
                return self._memoized(node, lambda: self._of_attribute(owner, name, scope))
            case ast.Call():
                return self._memoized(node, lambda: self._of_call(node, scope))
            case (
                ast.Subscript(part)
                | ast.Starred(part)
                | ast.Await(part)
                | ast.NamedExpr(value=part)
            ):
                return self.values(part, scope)
            case ast.ListComp(part) | ast.SetComp(part) | ast.GeneratorExp(part):
                return self.values(part, scope) | {Opaque.FOREIGN}
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts) | ast.BoolOp(values=parts):
                return self._all(parts, scope)
            case ast.Dict(keys, values):
                return self._all([*keys, *values], scope)
            case ast.DictComp(one, two) | ast.IfExp(_, one, two) | ast.BinOp(one, _, two):
                return self._all([one, two], scope)
        return {Opaque.FOREIGN}

    def of_symbols(self, symbols: Iterable[Symbol]) -> Values:
        found: Values = set()
        # The order is fixed, since the answer within a cycle depends on where it was entered.
        for scope, name in sorted(symbols, key=lambda each: (each.scope.place, each.name)):
            if name == MODULE:
                found.add(scope)
            for binding in scope.bindings.get(name, ()) if name != "*" else ():
                found |= self._memoized(binding, partial(self._of_binding, binding))
        return found

    def _of_name(self, name: str, scope: Scope) -> Values:
        if symbols := self.sources.visible(name, scope):
            return self.of_symbols(symbols)
        return _foreign(name) if hasattr(builtins, name) else {Opaque.UNKNOWN}

    def _of_attribute(self, owner: ast.expr, name: str, scope: Scope) -> Values:
        owners = self.values(owner, scope)
        if owners == {Opaque.FOREIGN} or name in _HF_CONFIGS:
            return _foreign(name)
        return self.of_symbols(self.members(owners, name, scope)) or {Opaque.UNKNOWN}

    def _of_call(self, call: ast.Call, scope: Scope) -> Values:
        match call.func:
            case ast.Name("super"):
                while scope.parent and not scope.is_class:
                    scope = scope.parent
                return {scope}
            case ast.Attribute(owner, name) if name in _RETURN_AN_ITEM and not call.keywords:
                if (items := self.values(owner, scope)) != {Opaque.FOREIGN} and not self.members(
                    items, name, scope
                ):
                    return items
        found = self.values(call.func, scope)
        match call.func:
            case ast.Name(name) | ast.Attribute(attr=name) if name in _RETURN_AN_ARGUMENT:
                found = found | self._all(call.args, scope)
        called = sorted((each for each in found if isinstance(each, Scope)), key=lambda s: s.place)
        return (found & {*Opaque}).union(*map(self._result_of, called))

    def _result_of(self, called: Scope) -> Values:
        if not isinstance(called.node, Function):
            return {called}
        if called.node.returns is None:
            return {Opaque.UNKNOWN}
        return self._of_annotation(called.node.returns, called)

    def _of_binding(self, binding: Binding) -> Values:
        node, scope = binding.node, binding.scope
        if binding.imported:
            source, name = binding.imported
            if symbols := self.sources.imported(source, name):
                return self.of_symbols(symbols)
            return _foreign(name)
        if isinstance(node, Definition):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            return self._result_of(scope.child(node)) if is_property else {scope.child(node)}
        if isinstance(node, ast.arg) and node.annotation is None:
            is_self = node.arg in ("self", "cls") and scope.parent and scope.parent.is_class
            return {scope.parent if is_self and scope.parent else Opaque.UNKNOWN}
        if binding.annotation is None:
            return self.values(binding.value, scope)
        declared = self._of_annotation(binding.annotation, scope)
        return declared | (self.values(binding.value, scope) - {*Opaque})

    def _of_annotation(self, node: ast.expr, scope: Scope) -> Values:
        match node:
            case ast.Subscript(ast.Name("Literal")):
                return {Opaque.FOREIGN}
            case ast.Subscript(one, two) | ast.BinOp(one, _, two):
                return self._of_annotation(one, scope) | self._of_annotation(two, scope)
            case ast.Tuple(parts):
                return set().union(*(self._of_annotation(part, scope) for part in parts))
            case ast.Constant(str(text)):
                try:
                    return self._of_annotation(ast.parse(text, mode="eval").body, scope)
                except SyntaxError:  # a note in Annotated[...]
                    return set()
        return self.values(node, scope)

    def _all(self, nodes: Iterable[ast.AST | None], scope: Scope) -> Values:
        return set().union(*(self.values(node, scope) for node in nodes))

    def _memoized(self, key: object, find: Callable[[], Values]) -> Values:
        if key not in self._known:
            self._known[key] = set()  # This ends a cycle, such as `x = x.copy()`.
            self._known[key] = find()
        return self._known[key]


def classes(values: Values) -> set[Scope]:
    return {each for each in values if isinstance(each, Scope) and each.is_class}


def _foreign(name: str) -> Values:
    return {Opaque.UNKNOWN if name in _UNTYPED else Opaque.FOREIGN}
