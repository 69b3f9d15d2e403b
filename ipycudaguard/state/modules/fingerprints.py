"""Tells whether a value is the same in two processes, without sending it."""

import ctypes
import enum
import functools
import types
import weakref
from typing import Any, Literal

import xxhash

from ipycudaguard.compat import python_for_worker
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import ATOMS, attributes, defining_module, is_a, module_dict
from ipycudaguard.state.provenance import is_user_module

# The sort of value, the module that defines it, and what tells it from others. It is a plain tuple
# because some 300,000 of them are made at the start, and because `marshal` takes no other.
Fingerprint = tuple[Literal["atom", "code", "module", "object"], str, Any]

CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func",),
    functools.partialmethod: ("func",),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}
_DEEPEST, _MOST_ITEMS = 4, 20
# ctypes makes each pointer's and array's class once, and names the first to ask as its module.
_C_TYPES = type(ctypes.POINTER(ctypes.c_int)), type(ctypes.c_int * 1)


def fingerprint(value: Any, depth: int = 0) -> Fingerprint:
    """An instance or a container counts by its class alone. What it holds is compared apart."""
    cls = type(value)
    if cls is types.FunctionType:
        return "code", defining_module(value), _of_function(value, depth)
    if type(cls) is type and cls in ATOMS:
        return "atom", cls.__name__, value if value == value else "nan"
    if issubclass(cls, type):
        if any(cls is meta for meta in _C_TYPES):
            return "code", "ctypes", value.__name__
        # An edit may change the shape of the user's class. A library's is the same by its name.
        is_users = is_user_module(defining_module(value))
        shape = is_users and [value.__basicsize__, *map(str, value.__bases__)]
        return "code", defining_module(value), (value.__qualname__, shape)
    if cls is types.BuiltinFunctionType:
        return "code", "", value.__name__
    if type(cls) is type and cls in _WRAPPERS and depth < _DEEPEST:
        inner = [fingerprint(getattr(value, name, None), depth + 1) for name in _WRAPPERS[cls]]
        return "code", inner[0][1], (cls.__name__, inner)
    if issubclass(cls, types.ModuleType):
        return "module", "", module_dict(value).get("__name__")
    if cls is tuple and len(value) < _MOST_ITEMS and all(type(v) in (str, int) for v in value):
        return "atom", "tuple", value
    if cls is tuple and depth < 2:
        return "object", "builtins", [fingerprint(item, depth + 1) for item in value[:_MOST_ITEMS]]
    if cls is weakref.ref and depth < _DEEPEST:
        return "object", "weakref", (label(value()), fingerprint(value(), _DEEPEST))
    member = str(attributes(value).get("_name_")) if issubclass(cls, enum.Enum) else ""
    return "object", defining_module(value), (cls.__name__, member)


def _of_function(function: types.FunctionType, depth: int) -> object:
    code = function.__code__
    wrapped = function.__dict__.get("__wrapped__") if depth < _DEEPEST else None
    inner = wrapped and fingerprint(wrapped, depth + 1)
    if code.co_filename.startswith("<") or is_installed(code.co_filename):
        # A wrapper is known by the module that made it, since some, such as networkx's, replace
        # their own code on the first call.
        maker = function.__globals__.get("__name__")
        return function.__qualname__, (maker, inner) if inner else (
            code.co_firstlineno,
            len(code.co_code),
        )
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    prints = [fingerprint(default, _DEEPEST) for default in defaults] if depth < _DEEPEST else []
    return xxhash.xxh3_64_intdigest(python_for_worker.code_bytes(code)), prints, inner


def label(item: object) -> str:
    """Tells a list's instances of one class apart, since imports may add them in another order."""
    if type(item) in ATOMS or is_a(item, CODE):
        return ""
    return next((value for value in attributes(item).values() if type(value) is str), "")[:100]
