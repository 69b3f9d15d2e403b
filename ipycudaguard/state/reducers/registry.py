"""Where reducers register, and the kinds for objects that both processes already have."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ipycudaguard.state.kinds import Description, Kind, is_a
from ipycudaguard.state.provenance import home
from ipycudaguard.state.reducers.containers import native

if TYPE_CHECKING:
    from ipycudaguard.state.encode import Walk

Reducer = Callable[[Any, "Walk"], Description]

REDUCERS: dict[str, Reducer] = {}


def qualified(cls: type) -> str:
    return f"{home(cls)}.{cls.__qualname__}"


def reduces(*classes: type | str) -> Callable[[Reducer], Reducer]:
    """Register a reducer for these classes and their subclasses. A name spares an import."""

    def register(reducer: Reducer) -> Reducer:
        for cls in classes:
            REDUCERS[cls if isinstance(cls, str) else qualified(cls)] = reducer
        return reducer

    return register


def look_up(module: str, *path: str) -> Any:
    """Follow a dotted name, taking from a class what it holds rather than what it would bind."""
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    for name in path:
        if is_a(found, type) and name in vars(found):
            found = vars(found)[name]
        else:
            found = getattr(found, name)
    return found


def _named(type_name: str, *path: str) -> Any:
    found = look_up(*path)
    # A library may fill a global on first use, so the name can mean something else here.
    if type(found).__name__ != type_name and not is_a(found, types.ModuleType):
        raise LookupError(f"{'.'.join(path)} is not a {type_name} in this process")
    return found


def _refill(container: Any, *content: Any) -> None:
    native(type(container)).write(container, *content)


NAMED = Kind("named", _named, by_reference=True)
# A library's own container, whose content the notebook has a hand in.
ANCHORED = Kind("anchored", look_up, _refill, hashed=True)
# The namespace, the shell or a standard stream. Each replica supplies its own.
SPECIAL = Kind("special", str, by_reference=True)
