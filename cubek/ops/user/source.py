"""What tells a user's kernel, its calls and its configs apart, and its text for a worker."""

import ast
import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl

from cubek.core.blueprint import Blueprint
from cubek.core.codec import text_digest
from cubek.kernels.gpu.triton_private import InterpretedFunction, JITFunction, is_jitted
from cubek.ops.user.problem import CONFIG_STRATEGY, MAX_SIZE, KernelProblem

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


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
    if isinstance(node, ast.Attribute):
        module = _value(node.value, scope)
        return getattr(module, node.attr, None) if isinstance(module, ModuleType) else None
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


def name_of(function: Any) -> str:
    """The same whether its file is run or imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        spec = function.__globals__.get("__spec__")
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    return f"{module}.{function.__name__}"


def _text(value: Any) -> str:
    named = getattr(value, "__name__", None)  # a function's repr holds its address
    return ascii(named or value)


def traits_of(name: str, value: Any, is_key: bool = False) -> tuple[str, ...]:
    """The dtype of each tensor in an argument, however deep. A key's other values count too."""
    if hasattr(value, "data_ptr"):
        return (f"{name}={str(value.dtype).removeprefix('torch.')}",)
    if hasattr(value, "block_shape"):  # a descriptor, whose block a config's hook may set
        return traits_of(f"{name}.base", value.base)
    if is_jitted(value):  # a helper is part of the code that was checked
        return (f"{name}={_text(value)}#{text_digest(text_of(value))[:8]}",)
    if isinstance(value, tuple | list) and any(traits_of(name, item) for item in value):
        parts = (traits_of(f"{name}[{at}]", item, is_key) for at, item in enumerate(value))
        return tuple(chain.from_iterable(parts))
    return (f"{name}={_text(value)}",) if is_key else ()


def problem_of(name: str, keys: Sequence[str], arguments: Mapping[str, Any]) -> KernelProblem:
    """`arguments` are in the kernel's order."""
    sizes: dict[str, int] = {}
    traits: list[str] = []
    for key, value in arguments.items():
        if key in keys and type(value) is int and 1 <= value <= MAX_SIZE:
            sizes[key] = value
        else:
            traits += traits_of(key, value, key in keys)
    return KernelProblem(name, tuple(sizes), tuple(sizes.values()), tuple(traits))


def blueprint_of(config: Any) -> Blueprint:
    knobs = {
        name: value if type(value) in (int, bool) and abs(value) <= MAX_SIZE else _text(value)
        for name, value in config.all_kwargs().items()
    }
    if config.pre_hook:
        knobs["pre_hook"] = getattr(config.pre_hook, "__name__", type(config.pre_hook).__name__)
    return Blueprint(op=KernelProblem.op, strategy=CONFIG_STRATEGY, knobs=knobs)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__name__", type(function).__name__))


def digest_of(kernel: Any, configs: Iterable[Any], functions: Iterable[Any], *rest: object) -> str:
    """It changes with the kernel, its configs, and the `functions` that set it up or check it."""
    texts = [
        text_of(kernel),
        *(blueprint_of(config).key for config in configs),
        *map(_source, dict.fromkeys(filter(None, functions))),
        repr(rest),
    ]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]
