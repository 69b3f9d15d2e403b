"""The dotted names that the notebook assigns to in libraries, such as `torch._dynamo.config.x`.

A comparison of modules cannot find these when a property or a `__setattr__` puts the value into
native code or a private table. Only the cell's source shows that such a setting exists.
"""

import ast
import ctypes
import functools
import inspect
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from ipycudaguard.introspection import MISSING, defining_module, is_a, module_dict, package
from ipycudaguard.report.messages import note
from ipycudaguard.state.modules.holders import Assigned
from ipycudaguard.state.modules.places import ASSIGNED, Edit, Path
from ipycudaguard.state.modules.resolver import CONTAINERS, Resolver
from ipycudaguard.state.modules.watcher import peek
from ipycudaguard.state.provenance import CORE, PROCESS_PACKAGES, is_user_module

_MUTATORS = set("add append clear discard extend insert pop remove setdefault update".split())

_SETTER = re.compile(r"(?:^|_)(?:set|seed|enable|disable)(?:$|[_A-Z])|Set[A-Z]")
# A dotted name, and whether a cell assigns to it, changes its content, or calls it as a setter.
Use = Literal["assigns", "changes", "calls"]
Target = tuple[tuple[str, ...], Use]


@functools.lru_cache(maxsize=4096)
def targets(source: str) -> frozenset[Target]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    found: list[tuple[ast.expr, Use]] = []
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                found.append((node, "assigns"))
            case ast.Subscript(value=container, ctx=ast.Store() | ast.Del()):
                found.append((container, "changes"))
            case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _MUTATORS:
                found.append((container, "changes"))
            case ast.Call(func=ast.Name("setattr"), args=[owner, ast.Constant(str(name)), _]):
                found.append((ast.Attribute(owner, name), "assigns"))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(name)) if _SETTER.search(name):
                found.append((node.func, "calls"))
    return frozenset((names, use) for node, use in found if (names := _dotted(node)))


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (names := _dotted(node.value)):
        return (*names, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def edits(wanted: Iterable[Target], namespace: dict[str, Any], resolver: Resolver) -> list[Edit]:
    """The present values of those targets that lie in libraries."""
    paths: set[Path] = set()
    for path, use, is_bare in _in_libraries(wanted, namespace, resolver):
        if use == "changes" and type(container := peek(path)) in CONTAINERS:
            resolver.carry(container)
            if id(container) in resolver.carried:
                paths.add(resolver.carried[id(container)])
                continue
        elif use != "assigns" or is_bare or (len(path) > 2 and _read(path[:-1]) is MISSING):
            continue
        paths.add(path)
        resolver.differing.add(path)
    return [Edit((*path, ASSIGNED), None, _read(path), is_patch=True) for path in sorted(paths)]


def native_settings(
    wanted: Iterable[Target], namespace: dict[str, Any], resolver: Resolver, reached: list[str]
) -> list[str]:
    """A note for each setter of the `reached` libraries whose setting no comparison can see."""
    calls = _in_libraries((t for t in wanted if t[1] == "calls"), namespace, resolver)
    setters = {path for path, *_ in calls if path[0] in reached and package(path[0]) not in CORE}
    return [
        note("native-setting", name=".".join(p)) for p in sorted(setters) if _is_native(peek(p))
    ]


def _is_native(setter: Any) -> bool:
    """Whether the function is native, or hands its work to a native setter."""
    setter = setter.__func__ if type(setter) in (classmethod, staticmethod) else setter
    if type(setter) is not types.FunctionType:
        return inspect.isroutine(setter)
    names = setter.__code__.co_names
    owners: list[Any] = [setter.__globals__.get(name) for name in names]
    files = (str(module_dict(o).get("__file__")) for o in owners if is_a(o, types.ModuleType))
    is_bound = any(file.endswith(".so") for file in files) or ctypes.CDLL in map(type, owners)
    called = [owner for name, owner in zip(names, owners, strict=True) if _SETTER.search(name)]
    return bool(called) and (is_bound or types.BuiltinFunctionType in map(type, called))


def _in_libraries(
    wanted: Iterable[Target], namespace: dict[str, Any], resolver: Resolver
) -> Iterator[tuple[Path, Use, bool]]:
    """Each target's path and use, and whether the notebook names it with no dot."""
    for (variable, *attributes), use in wanted:
        if root := _library_path(namespace.get(variable, MISSING), resolver):
            yield (*root, *attributes), use, not attributes


def _library_path(value: Any, resolver: Resolver) -> Path | None:
    module = value.__name__ if is_a(value, types.ModuleType) else defining_module(value)
    if value is MISSING or is_user_module(module):
        return None
    path = resolver.name(value) or resolver.watcher.index.get(id(value))
    is_there = path and peek(path) is value and package(path[0]) not in PROCESS_PACKAGES
    return path if is_there else None


def _read(path: Path) -> Any:
    return Assigned(path).entries[None]
