"""List the names that a module, class or function binds, from its syntax alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_Statement = ast.stmt | ast.ExceptHandler | ast.match_case
_REGISTERING = ("register_buffer", "register_parameter", "add_module")  # torch.nn.Module's methods


class Binding(NamedTuple):
    """A binding is one place that gives a name a value."""

    node: ast.AST
    scope: Scope  # The annotation and the value are evaluated here.
    annotation: ast.expr | None = None
    value: ast.expr | None = None  # This may be the container that the value comes out of.
    imported: tuple[str, str] | None = None  # a module, and a name in it or ""


@dataclass(eq=False)
class Scope:
    node: ast.Module | Definition
    file: str  # from the package's parent: vllm/config/vllm.py
    parent: Scope | None = None
    _children: dict[ast.AST, Scope] = field(default_factory=dict)

    @property
    def module(self) -> Scope:
        return self.parent.module if self.parent else self

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def place(self) -> tuple[str, int]:
        """Scopes are sorted by this key."""
        return self.file, getattr(self.node, "lineno", 0)

    def child(self, node: Definition) -> Scope:
        if node not in self._children:
            self._children[node] = Scope(node, self.file, self)
        return self._children[node]

    def path_to(self, name: str) -> str:
        """Return the name's dotted path from the module."""
        if self.parent is None or isinstance(self.node, ast.Module):
            return name
        return self.parent.path_to(f"{self.node.name}.{name}")

    def inner(self, name: str) -> list[Scope]:
        """Return the classes and functions of this name."""
        nodes = (binding.node for binding in self.bindings.get(name, ()))
        return [self.child(node) for node in nodes if isinstance(node, Definition)]

    @cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """Map each name to its bindings. Star imports are under "*".

        A class also binds the attributes of its instances.
        """
        found: dict[str, list[Binding]] = {}
        for node in own_nodes(self.node, expressions=isinstance(self.node, Function)):
            for name, binding in self._bound_by(node):
                found.setdefault(name, []).append(binding)
        for method in self.node.body if self.is_class else ():
            if isinstance(method, Function):
                for name, binding in self.child(method)._attributes_set(set()):
                    found.setdefault(name, []).append(binding)
        return found

    def _bound_by(self, node: ast.AST) -> Iterator[tuple[str, Binding]]:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, Binding(node, self)
            case ast.arg():
                yield node.arg, Binding(node, self, node.annotation)
            case ast.ExceptHandler(name=str(name)):
                yield name, Binding(node, self, node.type)
            case ast.Import():
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    yield alias.asname or module, Binding(node, self, imported=(module, ""))
            case ast.ImportFrom():
                for alias in node.names:
                    imported = (self.source_of(node), alias.name)
                    yield alias.asname or alias.name, Binding(node, self, imported=imported)
            case _:
                for target, binding in self._assignments(node):
                    if isinstance(target, ast.Name):
                        yield target.id, binding

    def source_of(self, node: ast.ImportFrom) -> str:
        """Return the full name of the module that the statement imports from."""
        package = self.file.split("/")[: -node.level] if node.level else []
        return ".".join(filter(None, [*package, node.module]))

    def _assignments(self, node: ast.AST) -> Iterator[tuple[ast.expr, Binding]]:
        pairs: list[tuple[ast.expr | None, ast.expr]] = []
        match node:
            case ast.AnnAssign():
                yield node.target, Binding(node, self, node.annotation, node.value)
            case ast.Assign():
                pairs = [(target, node.value) for target in node.targets]
            case ast.NamedExpr():
                pairs = [(node.target, node.value)]
            case ast.For() | ast.AsyncFor() | ast.comprehension():
                pairs = [(node.target, node.iter)]
            case ast.With() | ast.AsyncWith():
                pairs = [(item.optional_vars, item.context_expr) for item in node.items]
        while pairs:
            target, value = pairs.pop()
            if isinstance(target, ast.Starred):
                pairs.append((target.value, value))
            elif isinstance(target, ast.Tuple | ast.List):
                values = value.elts if isinstance(value, ast.Tuple) else []
                if len(values) != len(target.elts):
                    values = [value] * len(target.elts)
                pairs += zip(target.elts, values, strict=True)
            elif target is not None:
                yield target, Binding(node, self, value=value)

    def _attributes_set(self, seen: set[Scope]) -> Iterator[tuple[str, Binding]]:
        """Yield what a function sets on its first parameter, also through its module's helpers."""
        if self in seen or not isinstance(self.node, Function) or not self.node.args.args:
            return
        seen.add(self)
        first = self.node.args.args[0].arg
        for node in own_nodes(self.node, expressions=False):
            for target, binding in self._assignments(node):
                match target:
                    case ast.Attribute(ast.Name(owner), name) if owner == first:
                        yield name, binding
            match node.value if isinstance(node, ast.Expr) else None:
                case ast.Call(
                    ast.Attribute(ast.Name(owner), method), [ast.Constant(str(name)), *_]
                ):
                    if owner == first and method in _REGISTERING:
                        yield name, Binding(node, self)
                case ast.Call(ast.Name(helper), [ast.Name(owner), *_]) if owner == first:
                    for scope in self.module.inner(helper):
                        yield from scope._attributes_set(seen)


def own_nodes(root: ast.AST, expressions: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes under `root` in order, without entering its classes and functions."""
    pending = [*ast.iter_child_nodes(root)][::-1]
    while pending:
        node = pending.pop()
        if expressions or isinstance(node, _Statement):
            yield node
            if not isinstance(node, Definition):
                pending += [*ast.iter_child_nodes(node)][::-1]


def scopes_in(scope: Scope) -> Iterator[Scope]:
    """Yield this scope and all that it holds."""
    yield scope
    for node in own_nodes(scope.node, expressions=False):
        if isinstance(node, Definition):
            yield from scopes_in(scope.child(node))


def scope_at(module: Scope, line: int) -> Scope:
    """Return the innermost scope that holds the line, not counting its `def` or `class` line."""
    *_, innermost = (
        scope
        for scope in scopes_in(module)
        if isinstance(scope.node, ast.Module)
        or scope.node.lineno < line <= (scope.node.end_lineno or 0)
    )
    return innermost


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
