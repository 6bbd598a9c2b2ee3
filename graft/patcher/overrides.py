"""Tell from its syntax how one of our classes relates to the class that it extends."""

import ast

from graft.patcher.scopes import Function, Scope


def only_wraps(scope: Scope, name: str) -> bool:
    """Return whether the method leaves the work to the one that it overrides.

    A method that calls its base in one branch, and has other code beside it, counts as replacing.
    """
    node = scope.bindings[name][-1].node
    if not isinstance(node, Function):
        return False
    match node.body[ast.get_docstring(node) is not None :]:
        case [ast.If(body=statements, orelse=[])] | statements:
            return any(_always_calls(each, name) for each in statements)


def skips_constructor(scope: Scope) -> bool:
    """Return whether the class has a constructor that never runs its base's."""
    constructors = scope.inner("__init__")
    nodes = (node for each in constructors for node in ast.walk(each.node))
    return bool(constructors) and not any(_is_call(node, "__init__") for node in nodes)


def _always_calls(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.With(body=body) | ast.AsyncWith(body=body) | ast.Try(body=body):
            return any(_always_calls(each, name) for each in body)
        case ast.If(body=body, orelse=other):
            return all(any(_always_calls(each, name) for each in arm) for arm in (body, other))
    return not hasattr(statement, "body") and any(
        _is_call(node, name) for node in ast.walk(statement)
    )


def _is_call(node: ast.AST, name: str) -> bool:
    """Match `super().name(...)` and `Base.name(self, ...)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), called)):
            return called == name
        case ast.Call(ast.Attribute(ast.Name(base), called), [ast.Name("self"), *_]):
            return called == name and base[0].isupper()
    return False
