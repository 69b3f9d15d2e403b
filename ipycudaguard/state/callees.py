"""The functions that a cell can call, as far as the names in their code lead."""

import functools
import inspect
import textwrap
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ipycudaguard.introspection import defining_module, is_a, module_dict, package
from ipycudaguard.state.modules.watcher import peek
from ipycudaguard.state.provenance import CORE, is_library, is_users

_MOST_FOLLOWED = 2000
_METHODS = (staticmethod, classmethod, types.MethodType, property)


def of_cell(starts: Iterable[Any], attributes: set[str]) -> tuple[list[Any], list[Any]]:
    """The user's functions, and the libraries' classes and functions at which those stop."""
    own, libraries, queue, seen = [], [], deque(starts), set[int]()
    while queue:
        if id(value := queue.popleft()) in seen:
            continue
        seen.add(id(value))
        if is_a(value, types.ModuleType):
            queue += [module_dict(value)[name] for name in attributes & module_dict(value).keys()]
        elif is_a(value, (type, types.FunctionType)) and not is_users(value):
            libraries.append(value)
            queue.append(vars(value).get("__wrapped__"))
        else:
            queue += _leads_to(value)
            if type(value) is types.FunctionType:
                own.append(value)
    return own, libraries


def in_library(start: Any, name: str) -> list[types.FunctionType]:
    """The functions that use this name, and that a library's class or function leads to."""
    home = package(defining_module(start))
    # Neither torch nor NumPy gives a result by a string's hash, and both are large.
    if home in CORE or not is_library(home) or is_users(start):
        return []
    # What a library makes at run time may hold the user's model, which a cache would keep alive.
    is_global = peek((str(start.__module__), *start.__qualname__.split("."))) is start
    return (_cached_by_name if is_global else _by_name)(start, home).get(name, [])


def _by_name(start: Any, home: str) -> dict[str, list[types.FunctionType]]:
    found, seen, users = [start], {id(start)}, dict[str, list[types.FunctionType]]()
    for value in found:  # The list grows as functions are found.
        for name in _names(value.__code__) if type(value) is types.FunctionType else ():
            users.setdefault(name, []).append(value)
        for other in _leads_to(value) if len(found) < _MOST_FOLLOWED else ():
            # A function may name a class only to test for it, so only a class's bases are followed.
            is_code = type(other) is types.FunctionType or (is_a(value, type) and is_a(other, type))
            is_wanted = is_code and package(defining_module(other)) == home
            if id(other) not in seen and (is_wanted or type(other) in _METHODS):
                seen.add(id(other))
                found.append(other)
    return users


_cached_by_name = functools.lru_cache(maxsize=256)(_by_name)


def _leads_to(value: Any) -> list[Any]:
    if type(value) in _METHODS:
        return [value.fget if type(value) is property else value.__func__]
    if is_a(value, type):
        return [*value.__bases__, *vars(value).values()]
    if type(value) is not types.FunctionType:
        return []
    names = _names(value.__code__)
    named = [value.__globals__[name] for name in names & value.__globals__.keys()]
    modules = [module_dict(module) for module in named if is_a(module, types.ModuleType)]
    named += [members[name] for members in modules for name in names & members.keys()]
    return [vars(value).get("__wrapped__"), *named]


def _names(outer: types.CodeType) -> set[str]:
    return {name for code in codes(outer) for name in code.co_names}


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    if code.co_name != "__hash__":  # It only serves its own process's dicts and sets.
        yield code
        for constant in code.co_consts:
            if type(constant) is types.CodeType:
                yield from codes(constant)


@functools.lru_cache(maxsize=4096)
def source_of(code: types.CodeType) -> str:
    try:
        return textwrap.dedent(inspect.getsource(code))
    except (OSError, SyntaxError):
        return ""
