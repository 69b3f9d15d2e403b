"""Looks at the user's objects without running their code, which a proxy or a lazy object would."""

import importlib
import sys
import types
from typing import Any

MISSING: Any = object()
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_module_of = type.__dict__["__module__"].__get__


def is_a(value: object, cls: Any) -> bool:
    """`isinstance` that never asks the value for its `__class__`."""
    return issubclass(type(value), cls)


def attributes(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def package(module_name: str) -> str:
    return module_name.partition(".")[0]


def module_dict(module: types.ModuleType) -> dict[str, Any]:
    found: dict[str, Any] = vars(types.ModuleType)["__dict__"].__get__(module)
    return found


def defining_module(value: object) -> str:
    """The name of the module that defines a class, a function's code, or an instance's class."""
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__", ""))
    try:
        return str(_module_of(value if is_a(value, type) else type(value)))
    except AttributeError:
        return ""


def qualified(cls: type) -> str:
    return f"{defining_module(cls)}.{cls.__qualname__}"


def look_up(module: str, *path: str) -> Any:
    """Follow a dotted name, taking from a class what it holds rather than what it would bind."""
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    for name in path:
        held = is_a(found, type) and name in vars(found)
        found = vars(found)[name] if held else getattr(found, name)
    return found


def running_shell() -> Any:
    """IPython's shell, or None. A script is not made to import IPython to find that out."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
