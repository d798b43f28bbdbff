"""A jitted function as text and the globals that it reads: to tell edits, and to send it away."""

import ast
import hashlib
import inspect
import linecache
import textwrap
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import triton.language as tl

from cubek.kernels.gpu.triton_private import InterpretedFunction, JITCallable, JITFunction

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def is_jitted(value: object) -> bool:
    return isinstance(value, JITCallable | InterpretedFunction)


def _is_tritons(jitted: Any) -> bool:
    return bool(jitted.fn.__module__.startswith("triton."))


def _parts(jitted: Any) -> tuple[ast.AST, dict[str, Any]]:
    """Its definition with no decorators, and what the free names in that stand for."""
    function = jitted.fn
    lines = getattr(jitted, "raw_src", None) or inspect.getsourcelines(function)[0]
    tree: Any = ast.parse(textwrap.dedent("".join(lines))).body[0]
    tree.decorator_list = []
    code = function.__code__
    scope = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is defined further down
            scope[name] = cell.cell_contents
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    local = {*code.co_varnames, *(n.id for n in names if isinstance(n.ctx, ast.Store))}
    return tree, {n.id: scope[n.id] for n in names if n.id in scope and n.id not in local}


def _value(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and isinstance(
        module := _value(node.value, scope), ModuleType
    ):
        return getattr(module, node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def text_of(jitted: Any, seen: tuple[Any, ...] = ()) -> str:
    """With the helpers and constants that it uses. Comments and line numbers play no part."""
    if _is_tritons(jitted) or jitted.fn in seen:
        return ""
    tree, scope = _parts(jitted)
    texts = [ast.unparse(tree)]
    for node in ast.walk(tree):
        if is_jitted(value := _value(node, scope)):
            texts.append(text_of(value, (*seen, jitted.fn)))
        elif isinstance(value, tl.constexpr | int | float | str):
            texts.append(repr(value))
    return "\n".join(texts)


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _defined(kind: Any, name: str, text: str, scope: dict[str, Any], options: Any) -> Any:
    file = f"<kernel {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = scope | {"__name__": "captured", "_language": tl}  # the interpreter looks for tl
    exec(compile(text, file, "exec"), namespace)
    return kind(namespace[name], **options)


def reduced(jitted: Any) -> tuple[Any, ...]:
    """For pickle. Loading it does not run the script or module that defined the function."""
    if _is_tritons(jitted):
        return _imported, (jitted.fn.__module__, jitted.fn.__name__)
    tree, scope = _parts(jitted)
    interpreted = isinstance(jitted, InterpretedFunction)
    given = jitted.kwargs if interpreted else vars(jitted)
    options = {name: given[name] for name in _OPTIONS if name in given}
    kind = JITFunction if interpreted else type(jitted)
    return _defined, (kind, jitted.fn.__name__, ast.unparse(tree) + "\n", scope, options)
