"""A module's holders as they were at one moment, and the search that finds them."""

import builtins
import contextlib
import contextvars
import dis
import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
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
from ipycudaguard.state.containers import layout
from ipycudaguard.state.modules import holders
from ipycudaguard.state.modules.fingerprints import CODE, Fingerprint, label
from ipycudaguard.state.modules.holders import Prints, StateHolder, is_state
from ipycudaguard.state.modules.places import (
    ATTRIBUTES,
    MEMBERS,
    SLOTS,
    WEAK,
    Edit,
    Path,
    Place,
    holder_for,
    key_step,
    target_at,
)
from ipycudaguard.state.provenance import CORE, PROCESS_PACKAGES, is_user_module, is_users
from ipycudaguard.state.reach import mentions

# The search goes by levels, so a module that has more loses its deepest holders.
_MOST_HOLDERS = 20_000
_IMMUTABLE_TYPE = 1 << 8
_ASSIGNS_NONLOCAL = dis.opmap["STORE_DEREF"]
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
# The standard library's modules that keep their settings in instances of their own classes.
_STANDARD_OBJECTS = ("calendar", "mimetypes")

# A snapshot as the other process gets it: each holder's digest and fingerprints.
Summary = dict[Place, tuple[int, Prints]]
# An edit that would make the other process's module like ours, and what that has there now.
Difference = tuple[Edit, Fingerprint | None]
Found = Iterator[tuple[Place, Any]]
# By an object's id and what is read of it: its holder, and those below it, by relative places.
Searched = dict[tuple[int, str | None], tuple[StateHolder, list[tuple[Place, Any]]]]


class ModuleSnapshot:
    """A module's globals and its classes' attributes."""

    def __init__(self, name: str, module: types.ModuleType) -> None:
        self.name, self.module, self.is_users = name, module, is_user_module(name)
        members = holders.Members if self.is_users else holders.LibraryMembers
        self.holders: dict[Place, StateHolder] = {(name, MEMBERS): members(module)}
        self.holders |= {(name, key, MEMBERS): members(cls) for key, cls in _classes(name, module)}
        self._writers: dict[str, list[str]] = {}
        self._compared: tuple[Summary, list[Difference]] = {}, []
        self._watch(list(self.holders.values()))

    def _watch(self, watched: list[StateHolder]) -> None:
        self._polled = [holder for holder in watched if not holder.shows_changes]
        self._lives = [holder.live for holder in watched if holder.shows_changes]
        self._referents = gc.get_referents(*self._lives)

    def is_current(self) -> bool:
        polled = (holder.is_current() for holder in self._polled)
        return holders.still_hold(self._lives, self._referents) and all(polled)

    @functools.cached_property
    def digest(self) -> int:
        rows = sorted((repr(place), h.digest) for place, h in self.holders.items() if h.digest)
        return xxhash.xxh3_64_intdigest(repr(rows).encode(errors="replace"))

    def summary(self) -> Summary:
        return {place: (holder.digest, holder.prints()) for place, holder in self.holders.items()}

    def differences(self, theirs: Summary) -> list[Difference]:
        if self._compared[0] is not theirs:  # Most cells ask the same again.
            found = [
                (Edit(place, key, value), other)
                for place, holder in self.holders.items()
                if place in theirs and theirs[place][0] != holder.digest
                for key, value, other in holder.differences(theirs[place][1])
            ]
            whole = {(*edit.path, MEMBERS) for edit, _ in found}  # A class that differs goes whole.
            self._compared = theirs, [pair for pair in found if pair[0].place not in whole]
        return self._compared[1]

    def changes(self) -> Iterator[tuple[Edit, Any]]:
        """What has happened to the module since, and the old values."""
        for place, holder in self.holders.items():
            if not holder.is_current() and _is_at(place, holder):
                for key, value, old in holder.changes():
                    yield Edit(place, key, value), old

    def members(self) -> Iterator[tuple[Path, Any]]:
        for place, holder in self.holders.items():
            for name, value in holder.counted():
                yield (*place[:-1], name), value

    def writers(self, name: str) -> list[str]:
        """The module's functions and methods that assign to one of its globals."""
        if name not in self._writers:
            self._writers[name] = [
                path[-1]
                for path, function in self.members()
                if type(function) is types.FunctionType
                and name in function.__code__.co_names
                and function.__globals__ is module_dict(self.module)
                and name in mentions(function.__code__).stored
            ]
        return self._writers[name]


class DeepSnapshot(ModuleSnapshot):
    """The containers and objects that those globals and attributes lead to, at any depth."""

    # A global that the search has not reached the bottom of.
    left_out: str | None = None

    def __init__(self, name: str, module: types.ModuleType, searched: Searched) -> None:
        """`searched` has the holders that were read a moment ago, since modules share many."""
        super().__init__(name, module)
        tops, self.holders, self._searched = self.holders, {}, Searched()
        if package(name) in CORE:
            for key, value in tops[name, MEMBERS].counted():
                if type(value) in (dict, OrderedDict, defaultdict) and is_state(key, value):
                    self.holders[name, key] = holders.UsersEntries(value)
        else:
            self._search(tops, searched)
        self._watch([*tops.values(), *self.holders.values()])

    def unchanged(self) -> Searched:
        """What need not be read again, when something else in the module has changed."""
        return {key: entry for key, entry in self._searched.items() if entry[0].is_current()}

    def _search(self, tops: dict[Place, StateHolder], searched: Searched) -> None:
        queue = deque(found for place, top in tops.items() for found in _of_members(place, top))
        while queue and len(self.holders) < _MOST_HOLDERS:
            place, target = queue.popleft()
            aspect = place[-1] if place[-1] in (ATTRIBUTES, SLOTS) else None
            if (key := (id(target), aspect)) in self._searched:
                continue
            if key not in searched:
                holder = holder_for(place, target)
                searched[key] = holder, list(islice(_inside(holder), _MOST_HOLDERS))
            self.holders[place], inside = self._searched[key] = searched[key]
            start = place[:-1] if aspect else place
            queue += [((*start, *steps), value) for steps, value in inside]
        self.left_out = next((place[1] for place, _ in queue), None)


def _is_at(place: Place, holder: StateHolder) -> bool:
    """A holder that has been moved or replaced goes with the change to what contained it."""
    with contextlib.suppress(LookupError):
        return target_at(place) is holder.target
    return False


def _classes(name: str, module: types.ModuleType) -> Iterator[tuple[str, type]]:
    """The classes that a module defines and that can be changed, under their own names."""
    members = module_dict(module)
    for key, value in list(members.items()):
        is_open = is_a(value, type) and not value.__flags__ & _IMMUTABLE_TYPE
        if is_open and defining_module(value) == name:
            is_alias = key != value.__name__ and members.get(value.__name__) is value
            if not is_alias:
                yield key, value


def _of_members(place: Place, top: StateHolder) -> Found:
    # An enumeration's tables follow from its definition.
    holds_state = not is_a(top.target, enum.EnumType)
    for name, value in top.counted() if holds_state else ():
        if type(value) is types.FunctionType:
            yield from _of_function((*place[:-1], name), value)
        elif type(value) not in ATOMS and is_state(name, value):
            yield from _of_value((*place[:-1], name), value)


def _inside(holder: StateHolder) -> Found:
    """The holders one level below this one."""
    if isinstance(holder, holders.Attributes):
        for name, value in holder.counted():
            if type(value) not in ATOMS:
                yield from _of_value((name,), value)
    elif type(holder) is holders.Items:
        if not is_a(holder.live, set):
            yield from _of_items((), holder.entries[None])
    elif type(holder) is StateHolder:
        for key, value in holder.counted():
            if type(value) not in ATOMS and (step := key_step(key)):
                yield from _of_value((step,), value)


def _of_items(place: Place, items: Iterable[Any]) -> Found:
    for position, item in enumerate(items):
        if type(item) not in ATOMS:
            yield from _of_value((*place, (position, type(item).__name__, label(item))), item)


def _of_value(place: Place, value: Any) -> Found:
    if type(value) is dict or type(value) is list:
        is_globals = type(value) is dict and ("__builtins__" in value or value is vars(builtins))
        if not is_globals:
            yield place, value
        return
    if is_a(value, (*CODE, enum.Enum)):
        return
    if is_a(value, _WEAK_CONTAINERS):
        yield (*place, WEAK), value
        return
    if is_a(value, (dict, list, set, deque, contextvars.ContextVar)):
        yield place, value
    elif is_a(value, tuple):
        yield from _of_items(place, tuple.__iter__(value))
    # Of the standard library's objects, such as loggers and queues, only these merely hold values.
    if is_a(value, (threading.local, types.SimpleNamespace)):
        yield (*place, ATTRIBUTES), value
    elif type(value) is not tuple and _is_a_librarys(value):
        own = attributes(value)
        if own or (own is attributes(value) and not callable(value)):
            yield (*place, ATTRIBUTES), value
        if layout(type(value)).slots:
            yield (*place, SLOTS), value


def _is_a_librarys(value: Any) -> bool:
    module = defining_module(value)
    standard = package(module) in sys.stdlib_module_names and module not in _STANDARD_OBJECTS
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
        yield (*place, ATTRIBUTES), function


@functools.lru_cache(maxsize=1024)  # All the wrappers that one decorator makes have the same code.
def _assigned(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opcode == _ASSIGNS_NONLOCAL}
