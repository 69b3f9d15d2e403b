"""Keeps a snapshot of every imported module, and finds the stale ones in a few milliseconds."""

import ctypes
import itertools
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

from ipycudaguard.compat import python_for_worker
from ipycudaguard.introspection import MISSING, is_a, module_dict, package
from ipycudaguard.state.modules.places import Path
from ipycudaguard.state.modules.snapshot import DeepSnapshot, ModuleSnapshot, Searched
from ipycudaguard.state.provenance import (
    CORE,
    PROCESS_PACKAGES,
    is_library,
    is_user_module,
    used_by,
)

_VALUE = operator.attrgetter("value")
_LONGEST_CONSTANT = 200


def _loaded_modules() -> dict[str, types.ModuleType]:
    """The modules whose state matters to a cell, in the order of their import."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if is_a(module, types.ModuleType)
        and package(name) not in PROCESS_PACKAGES
        and module_dict(module).get("__name__") == name
    }


def is_constant(value: Any) -> bool:
    """Whether a copy of this atom would be another object. A long text is data, and no sentinel."""
    if type(value) is str or type(value) is bytes:
        return 1 < len(value) <= _LONGEST_CONSTANT
    return type(value) is float or (type(value) is int and 8 < value.bit_length() <= 64)


class ModuleWatcher:
    """A snapshot of every module, and an index from objects to the names that hold them."""

    def __init__(self) -> None:
        self.snapshots: dict[str, ModuleSnapshot] = {}
        # These take longer, so they are checked only for the libraries that a cell reaches.
        self.deep_snapshots: dict[str, DeepSnapshot] = {}
        # By package: its modules that have state to compare, and the packages that those use.
        self._libraries: dict[str, dict[str, None]] = {}
        self._uses: dict[str, set[str]] = {}
        self.index: dict[int, Path] = {}
        # The numbers and strings among those objects, by their paths with colons between the names.
        self.constants: dict[str, Any] = {}
        # The reducer for each of the libraries' classes, by id, since choosing one is slow.
        self.reducers: dict[int, Any] = {}
        # The name of each snapshot's module, in the order in which they were taken.
        self.log: list[str] = []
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
            self._listed, self._modules = listed, _loaded_modules()
            self._suspects.update(
                (name, None)
                for name, module in self._modules.items()
                if name not in self.snapshots or self.snapshots[name].module is not module
            )
        return self._modules

    def new(self) -> list[str]:
        """The modules that have no snapshot yet."""
        modules = self.modules()
        return [name for name in self._suspects if name in modules and name not in self.snapshots]

    def stale(self) -> list[str]:
        """The modules that are new, or have changed since their snapshot."""
        modules = self.modules()
        self._suspects.update(self._user_modules)
        # Reading the counters spares a look at each of some 300,000 values.
        if python_for_worker.dicts_have_versions():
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

    def update(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.snapshots and is_library(name):
                self._libraries.setdefault(package(name), {})[name] = None
                self._uses.pop(package(name), None)
            self.snapshots[name] = snapshot = ModuleSnapshot(name, self._modules[name])
            self.log.append(name)
            if snapshot.is_users:
                self._user_modules[name] = None
            elif python_for_worker.dicts_have_versions():
                self._watch_counters(snapshot)
            self.index[id(module_dict(snapshot.module))] = (name, "__dict__")
            for path, value in snapshot.members():
                if type(value) is not types.FunctionType or len(path) == 2:
                    known = self.index.get(id(value))
                    if known is None or known[0] == name or peek(known) is not value:
                        self.index[id(value)] = path
                        # marshal gives an interned string its identity back by itself.
                        is_interned = (
                            type(value) is str and is_constant(value) and sys.intern(value) is value
                        )
                        if is_constant(value) and not (is_interned or known or "__" in path[-1]):
                            self.constants[":".join(path)] = value

    def _watch_counters(self, snapshot: ModuleSnapshot) -> None:
        for members in (holder.live for holder in snapshot.holders.values()):
            if id(members) not in self._watched:
                self._watched[id(members)] = members  # or the counter could be freed memory
                self._owners.append(snapshot.name)
                self._counters.append(python_for_worker.dict_version(members))
                self._versions.append(self._counters[-1].value)

    def deep(self, names: Iterable[str]) -> dict[str, DeepSnapshot]:
        """Current deep snapshots of these modules."""
        found, searched = {}, Searched()
        for name in filter(sys.modules.__contains__, names):
            module, held = sys.modules[name], self.deep_snapshots.get(name)
            if not is_a(module, types.ModuleType):
                continue
            if not (held and held.module is module and held.is_current()):
                searched |= held.unchanged() if held else {}
                self.deep_snapshots[name] = held = DeepSnapshot(name, module, searched)
            found[name] = held
        return found

    def libraries(self) -> list[str]:
        return [name for names in self._libraries.values() for name in names]

    def libraries_reached(self, modules: Iterable[str]) -> list[str]:
        """The modules of the packages that these belong to, and of the packages that those use."""
        used = (used_by(name) if is_user_module(name) else [name] for name in modules)
        packages = sorted({package(n) for names in used for n in names} & self._libraries.keys())
        for name in packages:  # The list grows as packages are found.
            if name not in self._uses:
                own = () if name in CORE else self._libraries[name]
                self._uses[name] = {package(other) for module in own for other in used_by(module)}
            packages += (self._uses[name] & self._libraries.keys()).difference(packages)
        return [module for name in packages for module in self._libraries[name]]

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
