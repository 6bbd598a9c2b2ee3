"""Describe one of vLLM's names: its signature and default in words, and its body as a hash.

The result is the same on every Python, and ignores comments, docstrings, annotations and layout.
"""

import ast
import hashlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from graft.patcher.package import encode
from graft.patcher.scopes import Binding, Definition, Function, Scope, own_nodes

MODULE = "<module>"  # the path of a module itself
_SIGNATURE_DECORATORS = ("property", "cached_property", "classmethod", "staticmethod")
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_LONGEST_DEFAULT = 80  # A longer default is recorded as a hash.


class Fingerprint(NamedTuple):
    signature: str
    nodes: tuple[ast.AST, ...] = ()  # the nodes that bind the name
    value: ast.expr | None = None  # the value that a class's own body gives it

    @property
    def default(self) -> str | None:
        if self.value is None:
            return None
        text = ast.unparse(self.value)
        # Each Python writes an f-string in its own way.
        is_stable = not any(isinstance(node, ast.JoinedStr) for node in ast.walk(self.value))
        return text if is_stable and len(text) <= _LONGEST_DEFAULT else f"<{hash_of(self.value)}>"

    @property
    def definitions(self) -> list[Definition]:
        return [node for node in self.nodes if isinstance(node, Definition)]

    @property
    def line(self) -> int | None:
        return getattr(self.nodes[0], "lineno", None) if self.nodes else None

    def body(self) -> str | None:
        return hash_of(self.definitions) if self.definitions else None

    def methods_beyond(self, known: Collection[str]) -> list[Function]:
        classes = (each for each in self.nodes if isinstance(each, ast.ClassDef))
        members = (node for each in classes for node in own_nodes(each, expressions=False))
        return [each for each in members if isinstance(each, Function) and each.name not in known]


def hash_of(syntax: object) -> str:
    return digest(" ".join(_tokens(syntax)))


def digest(text: str) -> str:
    return hashlib.sha256(encode(text)).hexdigest()[:16]


def fingerprint(module: Scope, path: str) -> Fingerprint | None:
    """Describe the name at this dotted path. Return None if the module has no such name."""
    if path == MODULE:
        return Fingerprint("module")
    *outer, name = path.split(".")
    scopes = [module]
    for part in outer:
        scopes = [inner for scope in scopes for inner in scope.inner(part)]
    bindings = [binding for scope in scopes for binding in scope.bindings.get(name, ())]
    if not bindings:
        if name != "__init__" or not any(scope.is_class for scope in scopes):
            return None
        fields = [field for scope in scopes for field in fields_of(scope)]
        words = (ast.unparse(each.target) + "=..." * bool(each.value) for each in fields)
        return Fingerprint(f"fields({', '.join(words)})", tuple(fields))
    signature = " or ".join(sorted({*map(_signature, bindings)}))
    if not outer and _is_lazy(module, name):
        signature += ", served by __getattr__"
    nodes = tuple(binding.node for binding in bindings)
    given = [
        _unwrapped(each.value, each.scope)
        for each in bindings
        if each.scope.is_class and each.value
    ]
    return Fingerprint(signature, nodes, given[-1] if given else None)


def fields_of(scope: Scope) -> list[ast.AnnAssign]:
    """Return the annotations from which a dataclass or a named tuple takes its parameters."""
    return [
        node
        for node in (scope.node.body if scope.is_class else ())
        if isinstance(node, ast.AnnAssign) and _last_name(node.annotation) != "ClassVar"
    ]


def _unwrapped(value: ast.expr | None, scope: Scope) -> ast.expr | None:
    """Resolve a default through `Field(...)`, and through a constant of its class or module."""
    match value:
        case ast.Call(called, arguments, keywords) if _last_name(called).lower() == "field":
            options = {keyword.arg: keyword.value for keyword in keywords}
            if factory := options.get("default_factory"):
                return ast.copy_location(ast.Call(factory, [], []), factory)
            return _unwrapped(arguments[0] if arguments else options.get("default"), scope)
        case ast.Name(name):
            constants = scope.bindings.get(name) or scope.module.bindings.get(name)
            return (constants[0].value if constants else None) or value
    return value


def _signature(binding: Binding) -> str:
    node = binding.node
    if binding.imported:
        return f"import of {'.'.join(filter(None, binding.imported))}"
    if isinstance(node, ast.ClassDef):
        return f"class({', '.join(map(_last_name, node.bases))})"
    if not isinstance(node, Function):
        return "value"
    words = [name for name in map(_last_name, node.decorator_list) if name in _SIGNATURE_DECORATORS]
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
    """Return whether the module's `__getattr__` serves the name, which it finds by its string."""
    hooks = [scope.node for scope in module.inner("__getattr__")]
    if not hooks:
        return False
    values = (binding.value for each in module.bindings.values() for binding in each)
    keys = [key for value in values if isinstance(value, ast.Dict) for key in value.keys]
    places = [*keys, *(node for hook in hooks for node in ast.walk(hook))]
    return any(isinstance(node, ast.Constant) and node.value == name for node in places)


def _tokens(node: Any) -> Iterator[str]:
    """Serialise a syntax tree. Unlike ast.dump, this gives the same result on every Python."""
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
                if name not in _IGNORED_FIELDS and value not in (None, []):
                    yield f"{name}="
                    yield from _tokens(value)
            yield ")"
        case list():
            for each in node:
                yield from _tokens(each)
        case _:
            yield ascii(node)
