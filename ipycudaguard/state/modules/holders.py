"""The places where a library keeps state: its globals, class attributes, and what those contain.

A holder is one namespace or container. Its place leads there from the module, by attribute names
and by keys in tuples, so it means the same place in another process.
"""

import contextlib
import contextvars
import enum
import functools
import gc
import io
import operator
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from ipycudaguard.introspection import ATOMS, MISSING, attributes, is_a, module_dict, qualified
from ipycudaguard.state import per_process
from ipycudaguard.state.containers import native
from ipycudaguard.state.modules.provenance import is_users
from ipycudaguard.state.modules.watcher import fingerprint

Place = tuple[Any, ...]
# The last step of the place of an object's attributes, and of a weak container's entries.
NAMESPACE, SLOTS, WEAK = "__dict__", "__slots__", "__weakref__"

CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


class Change(NamedTuple):
    """Entries to set and keys to remove. With `keys` None, `values` is the whole new content."""

    keys: list[Any] | None
    values: list[Any]
    removed: list[Any]


class Holder:
    """A container, and what it held when this was made. Subclasses serve the other holders."""

    # Whether the garbage collector's list of what `live` refers to shows each change.
    shows_changes = True
    # Whether an entry that only the other process has is one that this process has removed.
    loses_entries = True

    def __init__(self, target: Any) -> None:
        self.target, self.live = target, self._live(target)
        self.keys, self.values = self.read()
        self._referents = gc.get_referents(self.live) if self.shows_changes else []

    def is_current(self) -> bool:
        if not self.shows_changes:
            return self.change_since() is None
        now, before = gc.get_referents(self.live), self._referents
        return len(now) == len(before) and all(map(operator.is_, now, before))

    def _live(self, target: Any) -> Any:
        return target

    def read(self) -> tuple[list[Any] | None, list[Any]]:
        if not is_a(self.live, dict):
            return None, list(native(type(self.live)).read(self.live)[0])
        pairs = self._pairs()
        return [key for key, _ in pairs], [value for _, value in pairs]

    def _pairs(self) -> list[tuple[Any, Any]]:
        return list(dict.items(self.live))

    def _present(self) -> Iterable[Any]:
        return dict.keys(self.live)

    @functools.cached_property
    def prints(self) -> list[int]:
        """One number for each entry, which is equal in two processes if the entry is."""
        if self.keys is not None:
            entries = zip(map(_print, self.keys), map(_print, self.values), strict=True)
        elif is_a(self.live, set):
            entries = zip(map(label, self.values), map(_print, self.values), strict=True)
        else:
            entries = zip(enumerate(map(label, self.values)), map(_print, self.values), strict=True)
        return list(map(xxhash.xxh3_64_intdigest, map(str.encode, map(repr, entries))))

    def change_from(self, prints: list[int], plain_keys: list[Any]) -> Change | None:
        """What turns the other process's holder, which has these entries, into this one."""
        if sorted(prints) == sorted(self.prints):
            return None
        if self.keys is None:
            return Change(None, self.values, [])
        theirs = set(prints)
        new = [at for at, entry in enumerate(self.prints) if entry not in theirs]
        ours = {key for key in self.keys if type(key) in ATOMS}
        removed = [key for key in plain_keys if key not in ours] if self.loses_entries else []
        return Change([self.keys[at] for at in new], [self.values[at] for at in new], removed)

    def change_since(self) -> Change | None:
        """What has happened to the holder since this was made."""
        keys, values = self.read()
        if keys is None or self.keys is None:
            same = len(values) == len(self.values) and all(map(operator.is_, values, self.values))
            return None if same else Change(None, values, [])
        before = dict(zip(map(_identity, self.keys), self.values, strict=True))
        new = [
            at
            for at, key in enumerate(keys)
            if before.get(_identity(key), Change) is not values[at]
        ]
        present = set(map(_identity, self._present()))
        removed = [key for key in self.keys if _identity(key) not in present]
        if not (new or removed):
            return None
        return Change([keys[at] for at in new], [values[at] for at in new], removed)

    def undoing(self, change: Change) -> Change:
        """What brings back the entries that `change` touches, as they were when this was made."""
        if change.keys is None or self.keys is None:
            return Change(None, self.values, [])
        touched = set(map(_identity, [*change.keys, *change.removed]))
        old = [at for at, key in enumerate(self.keys) if _identity(key) in touched]
        had = set(map(_identity, self.keys))
        added = [key for key in change.keys if _identity(key) not in had]
        return Change([self.keys[at] for at in old], [self.values[at] for at in old], added)

    def apply(self, change: Change) -> None:
        live = self.live
        if change.keys is None:
            native(type(live)).write(live, change.values, *native(type(live)).read(live)[1:])
            return
        base: Any = OrderedDict if is_a(live, OrderedDict) else dict
        for key in change.removed:
            if dict.__contains__(live, key):
                base.__delitem__(live, key)
        for key, value in zip(change.keys, change.values, strict=True):
            base.__setitem__(live, key, value)


class UsersEntries(Holder):
    """Those of a dict's entries that name a class or a function of the user's."""

    def _pairs(self) -> list[tuple[Any, Any]]:
        return [pair for pair in super()._pairs() if _names_users_code(pair)]


class Namespace(Holder):
    """The attributes of a module, a class, a function or an instance."""

    # A global that only the other process has is something that it has computed for itself.
    loses_entries = False

    def _live(self, target: Any) -> Any:
        return _namespace(target)

    def _pairs(self) -> list[tuple[Any, Any]]:
        return [pair for pair in super()._pairs() if is_state(*pair)]

    def apply(self, change: Change) -> None:
        if not is_a(self.target, type):
            return super().apply(change)
        # A class must be told, or it goes on using what it has cached.
        for name in filter(self.live.__contains__, change.removed):
            type.__delattr__(self.target, name)
        for name, value in zip(change.keys or (), change.values, strict=True):
            type.__setattr__(self.target, name, value)


class Slots(Holder):
    loses_entries = False

    def read(self) -> tuple[list[Any] | None, list[Any]]:
        held = {name: v for name, v in _in_slots(self.live).items() if is_state(name, v)}
        return list(held), list(held.values())

    def _present(self) -> Iterable[Any]:
        return _in_slots(self.live)

    def apply(self, change: Change) -> None:
        slots = slots_of(type(self.live))
        for name in _in_slots(self.live).keys() & change.removed:
            slots[name].__delete__(self.live)
        for name, value in zip(change.keys or (), change.values, strict=True):
            slots[name].__set__(self.live, value)


class ClosureCell(Holder):
    def read(self) -> tuple[list[Any] | None, list[Any]]:
        return None, gc.get_referents(self.live)

    def apply(self, change: Change) -> None:
        if change.values:
            (self.live.cell_contents,) = change.values


class ContextValue(Holder):
    shows_changes = False

    def read(self) -> tuple[list[Any] | None, list[Any]]:
        return None, [value for value in [self.live.get(MISSING)] if value is not MISSING]

    def apply(self, change: Change) -> None:
        self.live.set(next(iter(change.values), None))


class WeakEntries(Holder):
    """What the container holds weakly is read as a weak reference, so that it can still die."""

    shows_changes = False

    def read(self) -> tuple[list[Any] | None, list[Any]]:
        live = self.live
        pairs: list[tuple[Any, Any]]
        if is_a(live, weakref.WeakValueDictionary):
            named = (pair for pair in live.items() if not per_process.is_address(pair[0]))
            pairs = [(key, weakref.ref(value)) for key, value in named]
        elif is_a(live, weakref.WeakKeyDictionary):
            pairs = [(weakref.ref(key), value) for key, value in live.items()]
        else:
            pairs = [(weakref.ref(member), None) for member in live]
        return [key for key, _ in pairs], [value for _, value in pairs]

    def change_from(self, prints: list[int], plain_keys: list[Any]) -> Change | None:
        # Prints do not tell two instances of a class apart, so a new one could hide behind an old.
        change = super().change_from(prints, plain_keys)
        return change and Change(self.keys, self.values, change.removed)

    def _present(self) -> Iterable[Any]:
        # An entry whose object has died goes by itself, if the object dies in the other process.
        pairs = zip(self.keys or (), self.values, strict=True)
        dead = [pair[0] for pair in pairs if referent(*pair) is None]
        return [*(self.read()[0] or ()), *dead]

    def apply(self, change: Change) -> None:
        live, is_set = self.live, is_a(self.live, weakref.WeakSet)
        weak_keys = not is_a(live, weakref.WeakValueDictionary)
        for key in change.removed:
            if (key := key() if weak_keys else key) is not None:
                live.discard(key) if is_set else live.pop(key, None)
        for key, value in zip(change.keys or (), change.values, strict=True):
            if (held := key() if weak_keys else value()) is None:
                continue
            if is_set:
                live.add(held)
            else:
                live.update([(held, value) if weak_keys else (key, held)])


def referent(key: Any, value: Any) -> Any:
    """The object whose life an entry of `WeakEntries` shares."""
    return key() if type(key) is weakref.ref else value()


_BY_LAST_STEP = {NAMESPACE: Namespace, SLOTS: Slots, WEAK: WeakEntries}
_BY_TYPE = {types.CellType: ClosureCell, contextvars.ContextVar: ContextValue}


def holder_for(place: Place, target: Any) -> Holder:
    return (_BY_LAST_STEP.get(place[-1]) or _BY_TYPE.get(type(target), Holder))(target)


def holder_at(place: Place) -> Holder:
    """Raises LookupError if this process has no such place."""
    return holder_for(place, target_at(place))


def target_at(place: Place) -> Any:
    found: Any = sys.modules[place[0]]
    for step in place[1 : len(place) - (place[-1] in _BY_LAST_STEP)]:
        if (found := _follow(found, step)) is MISSING:
            raise LookupError(f"{step[0] if type(step) is tuple else step!r} is missing")
    return found


def _follow(owner: Any, step: Any) -> Any:
    if type(step) is str:
        if type(owner) is types.FunctionType and step in ("__closure__", "__defaults__"):
            return getattr(owner, step)
        found = _namespace(owner).get(step, MISSING)
        return _in_slots(owner).get(step, MISSING) if found is MISSING else found
    if is_a(owner, dict):
        if len(step) == 1:
            return dict.get(owner, step[0], MISSING)
        return next((v for key, v in dict.items(owner) if key_step(key) == step), MISSING)
    items = gc.get_referents(owner) if type(owner) is types.CellType else ()
    if is_a(owner, (list, tuple, deque)):
        items = list(owner)
    return items[step[0]] if step[0] < len(items) else MISSING


def key_step(key: Any) -> tuple[Any, ...] | None:
    """The step to a dict's entry, if the other process can tell which entry is meant."""
    if type(key) in (str, int) or key is None:
        return (key,)
    if is_a(key, type):
        return qualified(key), "class"
    return (repr(key), "member") if is_a(key, enum.Enum) else None


def label(item: Any) -> str:
    """Tells a list's instances of one class apart, since imports may add them in another order."""
    if type(item) in ATOMS or is_a(item, CODE):
        return ""
    return next((value for value in attributes(item).values() if type(value) is str), "")[:100]


def spelled(place: Place) -> str:
    shown = (step for step in place[1:] if step not in _BY_LAST_STEP)
    return str(place[0]) + "".join(f"[{s[0]!r}]" if type(s) is tuple else f".{s}" for s in shown)


def slots_of(cls: type) -> dict[str, Any]:
    owners = (vars(base) for base in cls.__mro__[::-1] if "__slots__" in vars(base))
    members = (pair for owner in owners for pair in owner.items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def _in_slots(owner: Any) -> dict[str, Any]:
    held = {}
    for name, slot in slots_of(type(owner)).items():
        with contextlib.suppress(AttributeError, TypeError):
            held[name] = slot.__get__(owner)
    return held


def _namespace(owner: Any) -> dict[str, Any]:
    if is_a(owner, type):
        members: dict[str, Any] = gc.get_referents(vars(owner))[0]
        return members
    if is_a(owner, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    return module_dict(owner) if is_a(owner, types.ModuleType) else attributes(owner)


def is_state(name: Any, value: Any) -> bool:
    """Code is left to `patches.py`, and whatever each process makes for itself is left out."""
    if type(value) is types.FunctionType:
        return False
    if type(name) is not str or name.endswith("__") or name == "_abc_impl":
        return False
    if type(value) not in ATOMS and (
        is_a(value, (*CODE, types.MethodType, io.IOBase, threading.Thread))
        or any("__get__" in vars(base) for base in type(value).__mro__[:-1])
    ):
        return False
    return not per_process.stays(name, value)


def _names_users_code(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_names_users_code, value))
    return is_a(value, (type, types.FunctionType)) and is_users(value)


def _identity(key: Any) -> Any:
    return key if type(key) in ATOMS else (id(key),)


def _print(value: Any, depth: int = 0) -> Any:
    if type(value) is str or type(value) is float:
        return value
    if type(value) is tuple and depth < 2:
        return [_print(item, depth + 1) for item in value[:16]]
    if type(value) is weakref.ref:
        return label(value()), fingerprint(value())
    if type(value) is int and value == os.getpid() and depth:
        return "this process"
    return value.name if is_a(value, enum.Enum) else fingerprint(value)
