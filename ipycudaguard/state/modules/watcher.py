"""Notices changes to imported modules and their classes, in a few milliseconds for all of them."""

import ctypes
import functools
import gc
import itertools
import marshal
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

from ipycudaguard.compat import cpython
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import ATOMS, MISSING, defining_module, is_a, module_dict, package
from ipycudaguard.state.modules.provenance import PROCESS_PACKAGES, is_user_module
from ipycudaguard.state.reach import mentions

# A module's name, then attribute names.
Path = tuple[str, ...]
# What sort of value it is, the module that defines it, and what tells it from others.
Fingerprint = tuple[str, str, Any]

_FUNCTION_HOLDERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func",),
    functools.partialmethod: ("func",),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}
# The interpreter and the import system write these.
_BOOKKEEPING = frozenset(
    """__abstractmethods__ __annotations__ __builtins__ __cached__ __dict__ __file__ __loader__
    __name__ __package__ __path__ __slotnames__ __spec__ __warningregistry__ __weakref__
    _abc_impl""".split()
)
_LIBRARY_BOOKKEEPING = _BOOKKEEPING | {"__doc__"}


_IMMUTABLE_TYPE = 1 << 8
_VALUE = operator.attrgetter("value")


def fingerprint(value: Any, depth: int = 0) -> Fingerprint:
    """What must be equal in two processes for a name to mean the same in both."""
    cls = type(value)
    if cls is types.FunctionType:
        return "code", defining_module(value), _function_print(value, depth)
    if type(cls) is type and cls in ATOMS:
        return "atom", cls.__name__, value if value == value else "nan"
    if issubclass(cls, type):
        # An edit may change the shape of the user's class. A library's is the same by its name.
        is_users = is_user_module(defining_module(value))
        shape = is_users and [value.__basicsize__, *map(str, value.__bases__)]
        return "code", defining_module(value), (value.__qualname__, shape)
    if cls is types.BuiltinFunctionType:
        return "code", "", value.__name__
    if type(cls) is type and cls in _FUNCTION_HOLDERS and depth < 4:
        inner = [fingerprint(getattr(value, n, None), depth + 1) for n in _FUNCTION_HOLDERS[cls]]
        return "code", inner[0][1], (cls.__name__, inner)
    if issubclass(cls, types.ModuleType):
        return "module", "", module_dict(value).get("__name__")
    if cls is tuple and len(value) < 20 and all(type(item) in (str, int) for item in value):
        return "atom", "tuple", value
    return "object", defining_module(value), cls.__name__


def _function_print(function: types.FunctionType, depth: int) -> Any:
    code = function.__code__
    wrapped = function.__dict__.get("__wrapped__") if depth < 4 else None
    inner = wrapped and fingerprint(wrapped, depth + 1)
    if code.co_filename.startswith("<") or is_installed(code.co_filename):
        return function.__qualname__, code.co_firstlineno, len(code.co_code), inner
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    prints = [fingerprint(default, 4) for default in defaults] if depth < 4 else []
    return xxhash.xxh3_64_intdigest(cpython.code_bytes(code)), prints, inner


def _same_method(one: Any, other: Any) -> bool:
    """A kernel binds the same method to `input` anew for every cell."""
    methods = type(one) is type(other) is types.MethodType
    return methods and one.__self__ is other.__self__ and one.__func__ is other.__func__


class ModuleSnapshot:
    """One module's globals and its classes' attributes, as they were."""

    def __init__(self, name: str, module: types.ModuleType) -> None:
        self.module, self.is_users, members = module, is_user_module(name), module_dict(module)
        # The user edits docstrings. A library only decorates its own, in each process alike.
        self._ignored = _BOOKKEEPING if self.is_users else _LIBRARY_BOOKKEEPING
        self.live: dict[Path, dict[str, Any]] = {(name,): members}
        for key, value in list(members.items()):
            patchable = is_a(value, type) and not value.__flags__ & _IMMUTABLE_TYPE
            if patchable and defining_module(value) == name and value.__name__ == key:
                self.live[name, key] = gc.get_referents(vars(value))[0]
        self.saved = {path: members.copy() for path, members in self.live.items()}
        self._values = gc.get_referents(*self.live.values())
        self._writers: dict[str, list[str]] = {}

    def is_current(self) -> bool:
        now, before = gc.get_referents(*self.live.values()), self._values
        moved = itertools.compress(zip(now, before, strict=True), map(operator.is_not, now, before))
        return len(now) == len(before) and all(itertools.starmap(_same_method, moved))

    def slots(self) -> Iterator[tuple[Path, Any]]:
        for owner, members in self.saved.items():
            for name, value in members.items():
                if type(name) is str and name not in self._ignored:
                    yield (*owner, name), value

    def changes(self) -> Iterator[tuple[Path, Any, Any]]:
        """Each slot that holds something else now, with its old and its new value."""
        for owner, live in self.live.items():
            saved = self.saved[owner]
            for name in {*saved, *live} - self._ignored:
                old, new = saved.get(name, MISSING), live.get(name, MISSING)
                if old is not new and type(name) is str:
                    yield (*owner, name), old, new

    def writers(self, name: str) -> list[str]:
        """The module's functions and methods that assign to one of its globals."""
        if name not in self._writers:
            self._writers[name] = [
                path[-1]
                for path, function in self.slots()
                if type(function) is types.FunctionType
                and name in function.__code__.co_names
                and function.__globals__ is self.live[path[:1]]
                and name in mentions(function.__code__).stored
            ]
        return self._writers[name]

    def fingerprints(self) -> dict[Path, Fingerprint]:
        return {path: fingerprint(value) for path, value in self.slots()}

    @functools.cached_property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(marshal.dumps(sorted(self.fingerprints().items()), 2))


def loaded_modules() -> dict[str, types.ModuleType]:
    """The modules whose state matters to a cell, in the order of their import."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if is_a(module, types.ModuleType)
        and package(name) not in PROCESS_PACKAGES
        and module_dict(module).get("__name__") == name
    }


class ModuleWatcher:
    """A snapshot of every module, and an index from objects to the names that hold them."""

    def __init__(self) -> None:
        self.snapshots: dict[str, ModuleSnapshot] = {}
        self.index: dict[int, Path] = {}
        # The reducer for each of the libraries' classes, by id, since choosing one is slow.
        self.reducers: dict[int, Any] = {}
        # The libraries' modules in the order in which their snapshots were last taken.
        self.taken: dict[str, int] = {}
        self.clock = 0
        self._suspects: dict[str, None] = {}
        self._user_modules: dict[str, None] = {}
        # For each watched dict: its module, its version counter, and the count when last read.
        self._owners: list[str] = []
        self._counters: list[ctypes.c_uint64] = []
        self._versions: list[int] = []
        self._watched: dict[int, dict[str, Any]] = {}
        self._listed: list[Any] = []
        self._modules: dict[str, types.ModuleType] = {}

    def modules(self) -> dict[str, types.ModuleType]:
        listed = list(sys.modules.values())
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            self._listed, self._modules = listed, loaded_modules()
            self._suspects.update(
                (name, None)
                for name, module in self._modules.items()
                if name not in self.snapshots or self.snapshots[name].module is not module
            )
        return self._modules

    def stale(self) -> list[str]:
        """The modules that are new, or have changed since their snapshot."""
        modules = self.modules()
        self._suspects.update(self._user_modules)
        # Reading the counters spares a look at each of some 300,000 values.
        if cpython.dicts_have_versions():
            before, self._versions = self._versions, list(map(_VALUE, self._counters))
            moved = map(operator.ne, before, self._versions)
            self._suspects.update(dict.fromkeys(itertools.compress(self._owners, moved)))
        else:
            self._suspects = dict.fromkeys(modules)
        self._suspects = {
            n: None for n in self._suspects if n in modules and not self._is_current(n)
        }
        return list(self._suspects)

    def _is_current(self, name: str) -> bool:
        held = self.snapshots.get(name)
        return held is not None and held.module is self._modules[name] and held.is_current()

    def update(self, names: list[str]) -> None:
        for name in names:
            self.snapshots[name] = snapshot = ModuleSnapshot(name, self._modules[name])
            if snapshot.is_users:
                self._user_modules[name] = None
            else:
                self._follow(name, snapshot)
            self.index[id(snapshot.live[name,])] = (name, "__dict__")
            for path, value in snapshot.slots():
                cls = type(value)
                if cls is not types.FunctionType or len(path) == 2:
                    known = self.index.get(id(value))
                    if known is None or known[0] == name or peek(known) is not value:
                        self.index[id(value)] = path

    def taken_since(self, clock: int) -> list[str]:
        recent = itertools.takewhile(lambda item: item[1] > clock, reversed(self.taken.items()))
        return [name for name, _ in recent if name in self._modules][::-1]

    def _follow(self, name: str, snapshot: ModuleSnapshot) -> None:
        self.clock += 1
        self.taken.pop(name, None)
        self.taken[name] = self.clock
        for members in snapshot.live.values() if cpython.dicts_have_versions() else ():
            if id(members) not in self._watched:
                self._watched[id(members)] = members  # or the counter could be freed memory
                self._owners.append(name)
                self._counters.append(cpython.dict_version(members))
                self._versions.append(self._counters[-1].value)

    def paths_to(self, value: object) -> tuple[Path, ...]:
        """Where an import puts the object. What a function assigns later, it may not have here."""
        path = self.index.get(id(value))
        snapshot = path and self.snapshots.get(path[0])
        if not (path and snapshot):
            return ()
        return () if len(path) == 2 and snapshot.writers(path[1]) else (path,)

    def release_user_modules(self) -> None:
        """Let go of the user's modules, whose globals may be large and may be deleted."""
        for name in self._user_modules:
            self.snapshots.pop(name, None)


def peek(path: Path) -> Any:
    """The value at a path through modules and classes, found without running any code."""
    found: Any = sys.modules.get(path[0], MISSING)
    for name in path[1:]:
        if is_a(found, types.ModuleType):
            members = module_dict(found)
            found = members if name == "__dict__" else members.get(name, MISSING)
        elif is_a(found, type):
            found = vars(found).get(name, MISSING)
        elif name == "__func__" and type(found) in (staticmethod, classmethod):
            found = found.__func__
        else:
            return MISSING
    return found
