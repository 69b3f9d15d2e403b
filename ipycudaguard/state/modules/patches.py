"""Changes to modules and their classes: which ones are the user's doing, and how they are applied.

The kernel compares its modules with the worker's fresh imports. Much differs that belongs to each
process alone (caches, handles, flags that say "initialised"), so a difference travels only on
evidence that it is a patch or a setting.
"""

import ast
import contextlib
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ipycudaguard.introspection import MISSING, defining_module, is_a, look_up, module_dict, package
from ipycudaguard.state.modules.provenance import (
    COMPILER,
    COMPILER_GLOBALS,
    PROCESS_PACKAGES,
    is_user_module,
)
from ipycudaguard.state.modules.resolver import CONTAINERS, Resolver, is_state
from ipycudaguard.state.modules.watcher import Fingerprint, ModuleSnapshot, Path, fingerprint, peek
from ipycudaguard.state.reach import Mentions, mentions

_SETTER = re.compile(r"(set|enable|disable|use)_")
_IMPORTERS = frozenset({"import_module", "__import__"})
_MUTATORS = set("add append clear discard extend insert pop remove setdefault update".split())


def read(path: Path) -> Any:
    with contextlib.suppress(AttributeError, ImportError):
        owner = look_up(*path[:-1])
        return vars(owner).get(path[-1], MISSING) if is_a(owner, type) else getattr(owner, path[-1])
    return MISSING


def write(path: Path, value: Any) -> None:
    owner = look_up(*path[:-1])
    if value is MISSING:
        with contextlib.suppress(AttributeError):
            delattr(owner, path[-1])
    elif read(path) is not value:
        setattr(owner, path[-1], value)


def is_patch(module: ModuleSnapshot, path: Path, value: Any, other: Fingerprint | None) -> bool:
    """Whether a slot should take `value` in the process where it has the fingerprint `other`."""
    if path[-1].startswith(COMPILER_GLOBALS) and path[-1] != "__import__":
        return False
    if is_user_module(path[0]):
        if is_a(value, types.ModuleType):  # An import binds a package's own modules by itself.
            is_own = module_dict(value).get("__name__") == ".".join(path)
            return not (is_own or _is_module(other))
        return not (value is MISSING and _is_module(other))
    if value is MISSING:
        return other is not None and by_user(other)
    sort, origin, _ = mine = fingerprint(value)
    if by_user(mine) or (other and by_user(other)):
        return True
    if sort == "code":
        origins = (path[0], origin, other[1] if other else "")
        if any(package(name) in PROCESS_PACKAGES or name.startswith(COMPILER) for name in origins):
            return False
        # A name that is new to a module is a lazy import's cache.
        return other[0] == "code" or not path[-1].startswith("_") if other else len(path) > 2
    if sort == "atom" and other and other[0] == "atom":
        if not path[-1].startswith("_") and (len(path) > 2 or path[-1].isupper()):
            return True
        return len(path) == 2 and any(map(_SETTER.match, module.writers(path[1])))
    return False


def _is_module(mark: Fingerprint | None) -> bool:
    return mark is not None and mark[0] == "module"


def by_user(mark: Fingerprint) -> bool:
    return mark[1] == "__main__" or is_user_module(mark[1]) or "'__main__'" in repr(mark[2])[:2000]


def by_notebook(value: Any) -> bool:
    sort, origin, _ = fingerprint(value)
    return origin == "__main__" and sort != "atom"


def user_imports(name: str) -> list[str]:
    """One of the user's modules, and the others of theirs that it uses."""
    found = [name]
    for module in found:
        for value in list(module_dict(sys.modules[module]).values()):
            other = value.__name__ if is_a(value, types.ModuleType) else defining_module(value)
            if other not in found and is_user_module(other):
                found.append(other)
        found += [other for other in _imported_later(module) if other not in found]
    return found


def _imported_later(module: str) -> list[str]:
    """The user's modules that a module's functions import, and so may share with the notebook."""
    members = module_dict(sys.modules[module])
    classes = (v for v in members.values() if is_a(v, type) and defining_module(v) == module)
    values = [*members.values(), *(value for cls in classes for value in vars(cls).values())]
    unwrapped = (v.__func__ if type(v) in (staticmethod, classmethod) else v for v in values)
    functions = (v for v in unwrapped if type(v) is types.FunctionType and v.__globals__ is members)
    found = [mentions(function.__code__) for function in functions]
    return imported_by(found, str(members.get("__package__") or ""))


def imported_by(code: list[Mentions], home: str = "") -> list[str]:
    """The user's modules that this code may import. `home` is the package that it lies in."""
    by_name = any(not _IMPORTERS.isdisjoint(found.read | found.attributes) for found in code)
    names = {name for found in code for name in found.imports}
    names |= {f"{home}.{name}".rstrip(".") for name in names if home}  # It may be relative.
    if not (by_name or names):
        return []
    packages = set(map(package, names))
    return [
        loaded
        for loaded in list(sys.modules)
        if (by_name or (package(loaded) in packages and any(_related(loaded, n) for n in names)))
        and is_user_module(loaded)
    ]


def _related(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def state_slots(slots: Iterable[tuple[Path, Any]]) -> list[Path]:
    """The slots of the user's own module that always travel, since they may have been mutated."""
    own = (path for path, v in slots if is_state(v) and not path[-1].startswith(COMPILER_GLOBALS))
    return [path for path in own if not (len(path) > 2 and _is_machinery(path))]


def _is_machinery(path: Path) -> bool:
    """Tables that `dataclass`, `Enum` or `Generic` derive from the class's definition."""
    reserved = path[-1].startswith("_") and path[-1].endswith("_")
    return reserved and type(peek(path)) is not types.FunctionType


# A dotted name that a cell assigns to, and whether it changes the content instead.
Target = tuple[tuple[str, ...], bool]


@functools.lru_cache(maxsize=4096)
def targets(source: str) -> frozenset[Target]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    found: list[tuple[ast.expr, bool]] = []
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                found.append((node, False))
            case ast.Subscript(value=container, ctx=ast.Store() | ast.Del()):
                found.append((container, True))
            case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _MUTATORS:
                found.append((container, True))
            case ast.Call(func=ast.Name("setattr"), args=[owner, ast.Constant(str(name)), _]):
                found.append((ast.Attribute(owner, name), False))
    return frozenset((names, inside) for node, inside in found if (names := _dotted(node)))


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (names := _dotted(node.value)):
        return (*names, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def assigned(
    wanted: Iterable[Target], namespace: dict[str, Any], resolver: Resolver
) -> Iterator[Target]:
    """The library slots among the targets. Library containers among them become carried."""
    for (variable, *attributes), inside in wanted:
        if variable not in namespace or is_user_module(defining_module(namespace[variable])):
            continue
        value = namespace[variable]
        if is_a(value, types.ModuleType) and is_user_module(value.__name__):
            continue
        root = resolver.name(value) or resolver.watcher.index.get(id(value))
        if root and peek(root) is not value:
            continue
        if root and package(root[0]) not in PROCESS_PACKAGES:
            if inside:
                resolver.carry(container := peek((*root, *attributes)))
                if id(container) in resolver.carried:
                    yield resolver.carried[id(container)], True
                elif type(container) in CONTAINERS:  # the library may rebind it, so it has no name
                    yield (*root, *attributes), False
            elif attributes and _exists((*root, *attributes[:-1])):
                yield (*root, *attributes), False


def _exists(path: Path) -> bool:
    return len(path) == 1 or read(path) is not MISSING
