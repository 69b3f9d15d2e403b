"""The namespaces and containers in which modules keep things, all read and written alike.

A holder remembers the entries that one of them had. It can then say what has changed here since,
and how it differs from its counterpart in another process.
"""

import contextlib
import functools
import gc
import io
import itertools
import marshal
import operator
import threading
import types
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import xxhash

from ipycudaguard.introspection import (
    ATOMS,
    MISSING,
    attributes,
    is_a,
    look_up,
    module_dict,
)
from ipycudaguard.state import per_process
from ipycudaguard.state.containers import Inline, layout, native
from ipycudaguard.state.modules.fingerprints import CODE, Fingerprint, fingerprint, label
from ipycudaguard.state.provenance import is_users

# The fingerprints of a holder's values, under names that are the same in both processes.
Prints = dict[Any, Fingerprint]

# The interpreter and the import system write these.
_BOOKKEEPING = frozenset(
    """__abstractmethods__ __annotations__ __builtins__ __cached__ __dict__ __file__ __loader__
    __name__ __package__ __path__ __slotnames__ __spec__ __warningregistry__ __weakref__
    _abc_impl""".split()
)


class _ById:
    """Stands for a key whose own `__hash__` and `__eq__` must not run."""

    __slots__ = ("key",)

    def __init__(self, key: object) -> None:
        self.key = key

    def __hash__(self) -> int:
        return id(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is _ById and other.key is self.key


def _wrapped(key: Any) -> Any:
    if type(key) is tuple and all(type(part) in (str, int) for part in key):
        return key
    return key if type(key) in ATOMS and key == key else _ById(key)


def _unwrapped(key: Any) -> Any:
    return key.key if type(key) is _ById else key


class StateHolder:
    """A dict. Subclasses show the other containers and namespaces as one too."""

    # Whether the garbage collector's list of what `live` refers to shows each change.
    shows_changes = True

    def __init__(self, target: Any) -> None:
        self.target, self.live = target, self._live(target)
        self.entries = self.read()
        self._referents = gc.get_referents(self.live) if self.shows_changes else []

    def _live(self, target: Any) -> Any:
        return target

    def read(self) -> dict[Any, Any]:
        return {_wrapped(key): value for key, value in list(dict.items(self.live))}

    def put(self, key: Any, value: Any) -> None:
        base: Any = OrderedDict if is_a(self.live, OrderedDict) else dict
        if value is not MISSING:
            base.__setitem__(self.live, key, value)
        elif dict.__contains__(self.live, key):
            base.__delitem__(self.live, key)

    def restore(self, key: Any) -> None:
        self.put(key, self.entries.get(_wrapped(key), MISSING))

    def counts(self, key: Any, value: Any) -> bool:
        """Whether an entry should agree in the two processes."""
        return True

    def counted(self) -> list[tuple[Any, Any]]:
        pairs = ((_unwrapped(key), value) for key, value in self.entries.items())
        return [pair for pair in pairs if self.counts(*pair)]

    def is_current(self) -> bool:
        if self.shows_changes:
            return still_hold([self.live], self._referents)
        return not any(self.changes())

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """The key, the new value and the old value of each entry that has changed here."""
        now = self.read()
        for key in self.entries | now:
            new, old = now.get(key, MISSING), self.entries.get(key, MISSING)
            if not _same(new, old) and self.counts(_unwrapped(key), old if new is MISSING else new):
                yield _unwrapped(key), new, old

    def prints(self) -> Prints:
        return {name: mark for name, mark, _, _ in self._printed()}

    @functools.cached_property
    def digest(self) -> int:
        """A sum, since the entries' order may depend on the order of imports."""
        entries = (marshal.dumps(entry[:2], 2) for entry in self._printed())
        return sum(map(xxhash.xxh3_64_intdigest, entries))

    def differences(self, theirs: Prints) -> list[tuple[Any, Any, Fingerprint | None]]:
        """The key, our value and their fingerprint of each entry that another process lacks."""
        ours = list(self._printed())
        found = [(key, v, theirs.get(n)) for n, mark, key, v in ours if theirs.get(n) != mark]
        surplus = theirs.keys() - {name for name, *_ in ours}
        return found + [(name, MISSING, theirs[name]) for name in surplus if type(name) in ATOMS]

    def _print(self, value: Any) -> Fingerprint:
        return fingerprint(value)

    def _printed(self) -> Iterator[tuple[Any, Fingerprint, Any, Any]]:
        """Each entry's name and fingerprint, then its key and value."""
        alike = Counter[bytes]()
        for key, value in self.counted():
            name, mark = key, self._print(value)
            # No name tells two instances of a class apart, so such entries can only be counted.
            if type(key) is not str and _wrapped(key) is not key:
                alike[both := marshal.dumps((fingerprint(key), mark), 2)] += 1
                name = both, alike[both]
            yield name, mark, key, value


class UsersEntries(StateHolder):
    """Those of a dict's entries that name a class or a function of the user's."""

    def counts(self, key: Any, value: Any) -> bool:
        return _names_users_code((key, value))


class Attributes(StateHolder):
    """The state among the attributes of an instance or a function."""

    def _live(self, target: Any) -> Any:
        return namespace_of(target)

    def counts(self, key: Any, value: Any) -> bool:
        return is_state(key, value)


class Members(Attributes):
    """All that a module or a class defines, its code too."""

    def read(self) -> dict[Any, Any]:
        return dict(self.live)

    def counts(self, key: Any, value: Any) -> bool:
        return type(key) is str and key not in _BOOKKEEPING

    def put(self, key: Any, value: Any) -> None:
        if not is_a(self.target, type):
            return super().put(key, value)
        if self.live.get(key, MISSING) is value:
            return
        # A class must be told, or it goes on using what it has cached. The Python code of its
        # metaclass has run already in the other process.
        setters = (base for base in type(self.target).__mro__ if _has_native_setter(base))
        meta: Any = next(setters)
        if value is MISSING:
            meta.__delattr__(self.target, key)
        else:
            meta.__setattr__(self.target, key, value)


class LibraryMembers(Members):
    def counts(self, key: Any, value: Any) -> bool:
        # The user edits docstrings. A library only decorates its own, in each process alike.
        return type(key) is str and key != "__doc__" and key not in _BOOKKEEPING


class Slots(Attributes):
    def _live(self, target: Any) -> Any:
        return target

    def read(self) -> dict[Any, Any]:
        return layout(type(self.live)).in_slots(self.live)

    def put(self, key: Any, value: Any) -> None:
        layout(type(self.live)).set_slot(self.live, key, value)


class Items(StateHolder):
    """A list, a set, a closure's cell or a context variable. Its whole content is one entry."""

    def read(self) -> dict[Any, Any]:
        if type(self.live) is types.CellType:
            return {None: Inline(gc.get_referents(self.live))}
        return {None: native(type(self.live)).read(self.live)[0]}

    def put(self, key: Any, value: Any) -> None:
        if type(self.live) is not types.CellType:
            base = native(type(self.live))
            base.write(self.live, value, *base.read(self.live)[1:])
        elif value:
            (self.live.cell_contents,) = value

    def _print(self, value: Any) -> Fingerprint:
        items = [marshal.dumps((label(item), fingerprint(item)), 2) for item in value]
        content = b"".join(sorted(items) if is_a(self.live, set) else items)
        return "object", "", xxhash.xxh3_64_intdigest(content)


class ContextValue(Items):
    shows_changes = False

    def read(self) -> dict[Any, Any]:
        value = self.live.get(MISSING)
        return {None: Inline([] if value is MISSING else [value])}

    def put(self, key: Any, value: Any) -> None:
        self.live.set(next(iter(value), None))


class WeakEntries(StateHolder):
    """What the container holds weakly is read as a weak reference, so that it can still die."""

    shows_changes = False

    def read(self) -> dict[Any, Any]:
        if is_a(self.live, weakref.WeakValueDictionary):
            return {_wrapped(key): weakref.ref(value) for key, value in self.live.items()}
        if is_a(self.live, weakref.WeakKeyDictionary):
            return {_ById(weakref.ref(key)): value for key, value in self.live.items()}
        return {_ById(weakref.ref(member)): None for member in self.live}

    def counts(self, key: Any, value: Any) -> bool:
        # An entry whose object has died goes by itself, if the object dies in the other process.
        return referent(key, value) is not None and not per_process.is_address(key)

    def differences(self, theirs: Prints) -> list[tuple[Any, Any, Fingerprint | None]]:
        # A new instance could hide behind an old one of its class, so every entry counts as new.
        return super().differences(dict.fromkeys(theirs, ("object", "", None)))

    def put(self, key: Any, value: Any) -> None:
        if not is_a(self.live, weakref.WeakValueDictionary):
            if (key := key()) is None:
                return
        elif value is not MISSING and (value := value()) is None:
            return
        if is_a(self.live, weakref.WeakSet):
            (self.live.discard if value is MISSING else self.live.add)(key)
        elif value is MISSING:
            self.live.pop(key, None)
        else:
            self.live[key] = value


class Assigned(StateHolder):
    """A dotted name, used as a cell uses it, so that properties and `__setattr__` run."""

    shows_changes = False

    def read(self) -> dict[Any, Any]:
        *owner_path, name = self.target
        with contextlib.suppress(AttributeError, ImportError):
            owner = look_up(*owner_path)
            value = vars(owner).get(name, MISSING) if is_a(owner, type) else getattr(owner, name)
            return {None: value}
        return {None: MISSING}

    def put(self, key: Any, value: Any) -> None:
        *owner_path, name = self.target
        if value is MISSING:
            with contextlib.suppress(AttributeError):
                delattr(look_up(*owner_path), name)
        elif self.read()[None] is not value:
            setattr(look_up(*owner_path), name, value)


def referent(key: Any, value: Any) -> Any:
    """The object whose life an entry of `WeakEntries` shares."""
    return key() if type(key) is weakref.ref else value()


def is_state(name: Any, value: Any) -> bool:
    """Whether an attribute is data, and not code or something that each process makes itself."""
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


def still_hold(containers: list[Any], before: list[Any]) -> bool:
    """Whether the containers refer to the same objects as before. All its loops run in C."""
    now = gc.get_referents(*containers)
    if len(now) != len(before) or not any(map(operator.is_not, now, before)):
        return len(now) == len(before)
    moved = itertools.compress(zip(now, before, strict=True), map(operator.is_not, now, before))
    return all(itertools.starmap(_same, moved))


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is Inline:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    if type(one) is types.MethodType:  # A kernel binds the same method to `input` for every cell.
        return one.__self__ is other.__self__ and one.__func__ is other.__func__
    # A property may make an equal number anew at each read.
    return type(one) in (str, int, float) and one == other


def namespace_of(owner: Any) -> dict[str, Any]:
    if is_a(owner, type):
        members: dict[str, Any] = gc.get_referents(vars(owner))[0]
        return members
    if is_a(owner, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    return module_dict(owner) if is_a(owner, types.ModuleType) else attributes(owner)


def _has_native_setter(meta: type) -> bool:
    return type(vars(meta).get("__setattr__")) is types.WrapperDescriptorType


def _names_users_code(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_names_users_code, value))
    return is_a(value, (type, types.FunctionType)) and is_users(value)
