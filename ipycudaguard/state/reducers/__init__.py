"""The table from type to reducer. Supporting a new type takes one function and one decorator."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ipycudaguard.state.kinds import Description
from ipycudaguard.state.provenance import is_users
from ipycudaguard.state.reducers import code, containers, objects, residents, system
from ipycudaguard.state.reducers.registry import (
    ANCHORED,
    NAMED,
    REDUCERS,
    SPECIAL,
    Reducer,
    qualified,
)

if TYPE_CHECKING:
    from ipycudaguard.state.encode import Walk

__all__ = ["ANCHORED", "NAMED", "SPECIAL", "Reducer", "code", "describe", "load_kinds", "system"]

# Each of these imports its library, so it is loaded only when one of that library's types is met.
_BY_LIBRARY = {"numpy": "arrays", "torch": "tensors", "pandas": "frames"}


def load_kinds(kind_name: str) -> None:
    """Import the reducers of the library that a kind's or a module's name starts with."""
    if module := _BY_LIBRARY.get(kind_name.partition(".")[0]):
        importlib.import_module(f"{__name__}.{module}")


def describe(value: object, walk: Walk) -> Description:
    if special := walk.atlas.special(value):
        return Description(SPECIAL, (special,))
    if name := walk.atlas.carried.get(id(value)):
        return Description(ANCHORED, name, containers.native(type(value)).read(value))
    if id(value) not in walk.replica.copied and (name := walk.atlas.name(value)):
        return Description(NAMED, (type(value).__name__, *name))
    cls = type(value)
    if id(cls) not in walk.replica.reducers:
        lasting = walk.atlas.watch.reducers
        walk.replica.reducers[id(cls)] = entry = lasting.get(id(cls)) or (cls, _choose(cls))
        if id(cls) not in lasting and not is_users(cls) and walk.atlas.name(cls):
            lasting[id(cls)] = entry
    return walk.replica.reducers[id(cls)][1](value, walk)


def _choose(cls: type) -> Reducer:
    names = [qualified(base) for base in cls.__mro__]
    for name in names:
        load_kinds(name)
    if residents.always_stays(names):
        return residents.stay
    if names[0] in containers.EXACT:
        return containers.EXACT[names[0]]
    registered = (REDUCERS[name] for name in names if name in REDUCERS)
    return next(registered, None) or objects.reducer_for(cls)
