"""Finds all the holders of one library's module, and tells whether any of them has changed."""

import contextvars
import dis
import enum
import functools
import gc
import operator
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from ipycudaguard.introspection import (
    ATOMS,
    attributes,
    defining_module,
    is_a,
    module_dict,
    package,
)
from ipycudaguard.state.modules.holders import (
    CODE,
    NAMESPACE,
    SLOTS,
    WEAK,
    WEAK_CONTAINERS,
    Holder,
    Place,
    UsersEntries,
    holder_for,
    is_state,
    key_step,
    label,
    slots_of,
)
from ipycudaguard.state.modules.provenance import PROCESS_PACKAGES, is_users

# The search goes by levels, so a module that has more loses its deepest holders.
_MOST_HOLDERS = 3000
# A larger container is a table of data. Its entries are compared, but not what lies in them.
_MOST_OPENED, _MOST_ITEMS_OPENED = 300, 50
_IMMUTABLE_TYPE = 1 << 8
_ASSIGNS_NONLOCAL = dis.opmap["STORE_DEREF"]

Found = Iterator[tuple[Place, Any]]
# By an object's id and what is read of it: its holder, and those below it, by relative places.
Read = dict[tuple[int, Any], tuple[Holder, list[tuple[Place, Any]]]]


class ModuleState:
    """All of one module's holders. With `only_users`, just the user's entries in its own dicts."""

    def __init__(self, module: types.ModuleType, only_users: bool, read: Read) -> None:
        """`read` has the holders of the modules that were examined a moment ago, to share them."""
        self.module, members = module, module_dict(module)
        name = members["__name__"]
        self.holders: dict[Place, Holder] = {}
        self._read = Read()
        if only_users:
            for key, value in list(members.items()):
                if type(value) in (dict, OrderedDict, defaultdict) and is_state(key, value):
                    self.holders[name, key] = UsersEntries(value)
        else:
            self._find([((name,), module), *_own_classes(name, members)], read)
        self._polled = [holder for holder in self.holders.values() if not holder.shows_changes]
        self._lives = [holder.live for holder in self.holders.values() if holder.shows_changes]
        self._referents = gc.get_referents(*self._lives)

    def is_current(self) -> bool:
        now, before = gc.get_referents(*self._lives), self._referents
        same = len(now) == len(before) and all(map(operator.is_, now, before))
        return same and all(holder.is_current() for holder in self._polled)

    def unchanged(self) -> Read:
        """What need not be read again, when something else in the module has changed."""
        return {key: entry for key, entry in self._read.items() if entry[0].is_current()}

    @functools.cached_property
    def digest(self) -> int:
        rows = sorted((repr(p), sorted(h.prints)) for p, h in self.holders.items() if h.values)
        return xxhash.xxh3_64_intdigest(repr(rows).encode(errors="replace"))

    def _find(self, owners: list[tuple[Place, Any]], read: Read) -> None:
        queue = deque(((*place, NAMESPACE), owner) for place, owner in owners)
        seen = set[tuple[int, Any]]()
        while queue and len(self.holders) < _MOST_HOLDERS:
            place, target = queue.popleft()
            aspect = place[-1] if place[-1] in (NAMESPACE, SLOTS) else None
            if (key := (id(target), aspect)) in seen:
                continue
            seen.add(key)
            if key not in read:
                holder = holder_for(place, target)
                read[key] = holder, list(_inside(holder, has_attributes=bool(aspect)))
            self.holders[place], inside = self._read[key] = read[key]
            start = place[:-1] if aspect else place
            queue += [((*start, *steps), value) for steps, value in inside]


def _own_classes(name: str, members: dict[str, Any]) -> Iterator[tuple[Place, type]]:
    for key, value in list(members.items()):
        open_class = is_a(value, type) and not value.__flags__ & _IMMUTABLE_TYPE
        if open_class and defining_module(value) == name and not issubclass(value, enum.Enum):
            yield (name, key), value


def _inside(holder: Holder, has_attributes: bool) -> Found:
    """The holders one level below this one."""
    if is_a(holder.target, (type, types.ModuleType)):
        for name, value in list(holder.live.items()):
            if type(value) is types.FunctionType and type(name) is str:
                yield from _of_function((name,), value)
    if not holder.shows_changes or (len(holder.values) > _MOST_OPENED and not has_attributes):
        return
    if holder.keys is None:
        if len(holder.values) <= _MOST_ITEMS_OPENED and not is_a(holder.live, set):
            yield from _of_items((), holder.values)
        return
    for key, value in zip(holder.keys, holder.values, strict=True):
        if type(value) in ATOMS:
            continue
        if has_attributes:
            yield from _of_value((key,), value)
        elif step := key_step(key):
            yield from _of_value((step,), value)


def _of_items(place: Place, items: Iterable[Any]) -> Found:
    for position, item in enumerate(items):
        if type(item) not in ATOMS:
            yield from _of_value((*place, (position, type(item).__name__, label(item))), item)


def _of_value(place: Place, value: Any) -> Found:
    if type(value) is dict or type(value) is list:
        if type(value) is list or "__builtins__" not in value:  # Or it is some module's globals.
            yield place, value
        return
    if is_a(value, (*CODE, enum.Enum)):
        return
    if is_a(value, WEAK_CONTAINERS):
        yield (*place, WEAK), value
        return
    if is_a(value, (dict, list, set, deque, contextvars.ContextVar)):
        yield place, value
    elif is_a(value, tuple) and len(value) <= _MOST_ITEMS_OPENED:
        yield from _of_items(place, tuple.__iter__(value))
    # Of the standard library's objects, such as loggers and queues, only these merely hold values.
    if is_a(value, (threading.local, types.SimpleNamespace)):
        yield (*place, NAMESPACE), value
    elif type(value) is not tuple and _is_a_librarys(value):
        own = attributes(value)
        if own or (own is attributes(value) and not callable(value)):
            yield (*place, NAMESPACE), value
        if slots_of(type(value)):
            yield (*place, SLOTS), value


def _is_a_librarys(value: Any) -> bool:
    module = defining_module(value)
    standard = package(module) in sys.stdlib_module_names and module not in (
        "calendar",
        "mimetypes",
    )
    return not (standard or _goes_another_way(value))


def _goes_another_way(value: Any) -> bool:
    """The user's own travels whole. What runs the process, such as its shell, never travels."""
    return package(defining_module(value)) in PROCESS_PACKAGES or is_users(value)


def _of_function(place: Place, function: types.FunctionType, depth: int = 0) -> Found:
    """What a function keeps between calls: in its closure, its defaults and its attributes."""
    keeps = function.__closure__ or function.__defaults__ or function.__dict__
    if not keeps or _goes_another_way(function):
        return
    code = function.__code__
    for position, cell in enumerate(function.__closure__ or ()):
        name, held = code.co_freevars[position], gc.get_referents(cell)
        at = (*place, "__closure__", (position, name))
        if held and type(held[0]) is types.FunctionType and depth < 3:
            yield from _of_function((*at, (0, "function")), held[0], depth + 1)
        elif held and is_state(name, held[0]):
            if _ASSIGNS_NONLOCAL in code.co_code[::2] and name in _assigned(code):
                yield at, cell
            else:
                yield from _of_items(at, held)
    for position, default in enumerate(function.__defaults__ or ()):
        if type(default) in (dict, list, set):
            name = code.co_varnames[code.co_argcount - len(function.__defaults__ or ()) + position]
            if is_state(name, default):
                yield (*place, "__defaults__", (position, name)), default
    if any(is_state(*pair) for pair in list(function.__dict__.items())):
        yield (*place, NAMESPACE), function


@functools.lru_cache(maxsize=1024)  # All the wrappers that one decorator makes have the same code.
def _assigned(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opcode == _ASSIGNS_NONLOCAL}
