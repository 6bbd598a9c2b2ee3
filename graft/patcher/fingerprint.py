"""Describes one of vLLM's names: its signature in words, and its body as a hash.

Both come out the same on every Python, and ignore comments, docstrings, annotations and layout.
"""

import ast
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from graft.patcher.package import encode
from graft.patcher.scopes import Binding, Definition, Function, Scope

MODULE = "<module>"  # the path of a module itself
_CALLED_DIFFERENTLY = ("property", "cached_property", "classmethod", "staticmethod")
_NOT_LOGIC = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")


class Fingerprint(NamedTuple):
    signature: str
    definitions: tuple[Definition, ...] = ()

    def body(self) -> str | None:
        return digest(" ".join(_tokens([*self.definitions]))) if self.definitions else None


def digest(text: str) -> str:
    return hashlib.sha256(encode(text)).hexdigest()[:16]


def fingerprint(module: Scope, path: str) -> Fingerprint | None:
    """None if the module has no such name."""
    if path == MODULE:
        return Fingerprint("module")
    *outer, name = path.split(".")
    scopes = [module]
    for part in outer:
        scopes = [inner for scope in scopes for inner in scope.inner(part)]
    bindings = [binding for scope in scopes for binding in scope.bindings.get(name, ())]
    if not bindings:
        fields = [field for scope in scopes for field in fields_of(scope) if name == "__init__"]
        return Fingerprint(f"fields({', '.join(fields)})") if fields else None
    signature = " or ".join(sorted({*map(_signature, bindings)}))
    if not outer and _is_lazy(module, name):
        signature += ", served by __getattr__"
    nodes = (binding.node for binding in bindings)
    return Fingerprint(signature, tuple(node for node in nodes if isinstance(node, Definition)))


def fields_of(scope: Scope) -> list[str]:
    """The parameters that a dataclass, a named tuple or the like takes from these annotations."""
    return [
        node.target.id + ("=..." if node.value else "")
        for node in (scope.node.body if scope.is_class else ())
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    ]


def _signature(binding: Binding) -> str:
    node = binding.node
    if binding.imported:
        return f"import of {'.'.join(filter(None, binding.imported))}"
    if isinstance(node, ast.ClassDef):
        return f"class({', '.join(map(_last_name, node.bases))})"
    if not isinstance(node, Function):
        return "value"
    words = [name for name in map(_last_name, node.decorator_list) if name in _CALLED_DIFFERENTLY]
    words += ["async"] if isinstance(node, ast.AsyncFunctionDef) else []
    return " ".join([*words, f"function({', '.join(_parameters(node.args))})"])


def _parameters(args: ast.arguments) -> Iterator[str]:
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + [*args.defaults]
    for count, (parameter, default) in enumerate(zip(positional, defaults, strict=True), 1):
        yield parameter.arg + _default(default)
        if count == len(args.posonlyargs):
            yield "/"
    if args.vararg or args.kwonlyargs:
        yield f"*{args.vararg.arg if args.vararg else ''}"
    for parameter, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        yield parameter.arg + _default(default)
    if args.kwarg:
        yield f"**{args.kwarg.arg}"


def _default(node: ast.expr | None) -> str:
    match node:
        case None:
            return ""
        case ast.Constant(value):
            return f"={value!a}"
        case ast.UnaryOp(ast.USub(), ast.Constant(value)):
            return f"=-{value!a}"
    return "=..."


def _last_name(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(inner) | ast.Call(inner):
            return _last_name(inner)
    return "..."


def _is_lazy(module: Scope, name: str) -> bool:
    """vLLM declares such a name for type checkers, and finds it at run time by its string."""
    hooks = [scope.node for scope in module.inner("__getattr__")]
    if not hooks:
        return False
    values = (binding.value for each in module.bindings.values() for binding in each)
    keys = [key for value in values if isinstance(value, ast.Dict) for key in value.keys]
    places = [*keys, *(node for hook in hooks for node in ast.walk(hook))]
    return any(isinstance(node, ast.Constant) and node.value == name for node in places)


def _tokens(node: Any) -> Iterator[str]:
    """Unlike ast.dump, leaves out what one Python has and another lacks."""
    match node:
        case ast.Expr(ast.Constant(str())):
            return
        case ast.Constant(value):
            yield ascii(value)
        case ast.JoinedStr(parts):  # each Python splits the text in its own way
            texts = (str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)
            yield f"f{''.join(texts)!a}"
            yield from _tokens([part for part in parts if not isinstance(part, ast.Constant)])
        case ast.AST():
            yield f"{type(node).__name__}("
            for name, value in sorted(ast.iter_fields(node)):
                if name not in _NOT_LOGIC and value not in (None, []):
                    yield f"{name}="
                    yield from _tokens(value)
            yield ")"
        case list():
            for each in node:
                yield from _tokens(each)
        case _:
            yield ascii(node)
