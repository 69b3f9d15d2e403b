"""What use has changed in a library since its import: registries, active contexts, settings.

The worker's fresh import is the baseline. Entries that differ from it in the kernel travel with the
cell, and those that the cell changes travel back. Only the libraries that a cell reaches count.
"""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ipycudaguard.introspection import ATOMS, defining_module, is_a, module_dict, package
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.modules.holders import Change, Holder, Place, holder_at, target_at
from ipycudaguard.state.modules.module_state import ModuleState, Read
from ipycudaguard.state.modules.provenance import COMPILER, is_generated, is_user_module
from ipycudaguard.state.modules.watcher import loaded_modules

# For each of a module's holders: its entries' prints, and those of its keys that are atoms.
Baseline = dict[str, dict[Place, tuple[list[int], list[Any]]]]
Changes = dict[Place, Change]

# These keep handles to native code beside their tables, and `settings.py` carries what matters of
# them. Only an entry that names a class or a function of the user's is taken from them.
_CORE = ("torch", "numpy")
# These serve the front end, or compile, separately in each process.
_LEFT_OUT = (
    *COMPILER,
    *("ipywidgets", "traitlets", "tqdm", "matplotlib_inline", "matplotlib.pyplot"),
    *("matplotlib.backends", "filelock", "psutil", "xxhash", "typing_extensions"),
)
# The standard library's registries. `standard_settings.py` carries the rest of its state.
_STANDARD = ("calendar", "mimetypes", "shutil", "urllib.request", "xml.etree.ElementTree")


def _is_library(name: str) -> bool:
    if name in _STANDARD:
        return True
    left_out = f"{name}.".startswith(tuple(f"{start}." for start in _LEFT_OUT))
    own = is_user_module(name) or is_generated(name)
    return not (left_out or own or package(name) in sys.stdlib_module_names)


class LibraryState:
    """One process's view of its libraries' holders."""

    def __init__(self) -> None:
        self._states: dict[str, ModuleState] = {}
        self._by_package: dict[str, list[str]] = {}
        self._uses: dict[str, set[str]] = {}
        self._seen: set[str] = set()
        # In a worker, for one job: the modules to examine, and what to put back afterwards.
        self._watched: dict[str, ModuleState] = {}
        self._undo: list[tuple[Holder, Change]] = []

    def new_modules(self) -> list[str]:
        """The libraries' modules that have been imported since the last call."""
        if self._seen >= sys.modules.keys():
            return []
        unseen, self._seen = sys.modules.keys() - self._seen, set(sys.modules)
        new = [name for name in loaded_modules() if name in unseen and _is_library(name)]
        for name in new:
            self._by_package.setdefault(package(name), []).append(name)
            self._uses.pop(package(name), None)
        return new

    def all_modules(self) -> list[str]:
        self.new_modules()
        return [name for names in self._by_package.values() for name in names]

    def modules_of(self, reached: Iterable[str]) -> list[str]:
        """The modules of the packages that these belong to, and of the packages that those use."""
        self.new_modules()
        used = (_used_by(name) if is_user_module(name) else {package(name)} for name in reached)
        packages = [name for name in set().union(*used) if name in self._by_package]
        for name in packages:
            if name not in self._uses:
                modules = () if name in _CORE else self._by_package[name]
                self._uses[name] = set().union(*map(_used_by, modules))
            packages += (self._uses[name] & self._by_package.keys()).difference(packages)
        return [module for name in packages for module in self._by_package[name]]

    def current(self, names: Iterable[str]) -> dict[str, ModuleState]:
        found, read = {}, Read()
        for name in filter(sys.modules.__contains__, names):
            module, state = sys.modules[name], self._states.get(name)
            if not (state and state.module is module and state.is_current()):
                read |= state.unchanged() if state else {}
                self._states[name] = state = ModuleState(module, package(name) in _CORE, read)
            found[name] = state
        return found

    def forget(self) -> None:
        """Let go of everything that the libraries held when they were last examined."""
        self._states.clear()

    def differences(self, names: list[str], ask: Callable[[dict[str, int]], Baseline]) -> Changes:
        """In the kernel: what the worker lacks. `ask` takes our digests to its `baseline`."""
        states, changes = self.current(names), Changes()
        for name, theirs in ask({name: state.digest for name, state in states.items()}).items():
            for place, holder in states[name].holders.items():
                if place in theirs and (change := holder.change_from(*theirs[place])):
                    changes[place] = change
        return changes

    def baseline(self, digests: dict[str, int]) -> Baseline:
        return {
            name: {
                place: (holder.prints, [key for key in holder.keys or () if type(key) in ATOMS])
                for place, holder in state.holders.items()
            }
            for name, state in self.current(digests).items()
            if state.digest != digests[name]
        }

    def begin(self, changes: Changes, names: list[str]) -> Iterator[tuple[Place, Exception]]:
        """In a worker: take the kernel's entries, and yield each place that would not take them."""
        for place, change in changes.items():
            try:
                holder = holder_at(place)
                self._undo.append((holder, holder.undoing(change)))
                holder.apply(change)
            except Exception as error:
                yield place, error
        self.new_modules()
        self._watched = self.current(names)

    def after_import(self) -> None:
        """The kernel will repeat this import, but not what the cell goes on to do."""
        self._watched |= self.current(self.new_modules())

    def changes(self) -> Changes:
        stale = [state for state in self._watched.values() if not state.is_current()]
        holders = (pair for state in stale for pair in state.holders.items())
        moved = ((place, holder) for place, holder in holders if not holder.is_current())
        changed = ((place, h, change) for place, h in moved if (change := h.change_since()))
        return {place: change for place, holder, change in changed if _is_at(place, holder)}

    def will_undo(self, changes: Changes) -> None:
        """These hold the cell's objects. The kernel sends them again when a cell needs them."""
        for place, change in changes.items():
            holder = self._watched[place[0]].holders[place]
            self._undo.append((holder, holder.undoing(change)))

    def end(self) -> None:
        while self._undo:
            holder, change = self._undo.pop()
            with contextlib.suppress(Exception):
                holder.apply(change)
        watched, self._watched = self._watched, {}
        self.current(watched)  # The old views of them hold the cell's objects too.


def _is_at(place: Place, holder: Holder) -> bool:
    """A holder that has been moved or replaced goes with the change to what contained it."""
    with contextlib.suppress(LookupError):
        return target_at(place) is holder.target
    return False


def _used_by(module: str) -> set[str]:
    values = list(module_dict(sys.modules[module]).values()) if module in sys.modules else []
    modules = (module_dict(v).get("__name__") for v in values if is_a(v, types.ModuleType))
    code = (v for v in values if is_a(v, (type, types.FunctionType)))
    return {package(str(name)) for name in (*modules, *map(defining_module, code))}


def packed(change: Change) -> Inline:
    keys = None if change.keys is None else Inline(change.keys)
    return Inline((keys, Inline(change.values), Inline(change.removed), os.getpid()))


def unpacked(keys: list[Any] | None, values: list[Any], removed: list[Any], pid: int) -> Change:
    """A library that notes its process id beside a value would take the copy for a forked one."""

    def with_our_pid(value: Any) -> Any:
        if type(value) is not tuple or not any(type(item) is int and item == pid for item in value):
            return value
        return tuple(os.getpid() if type(item) is int and item == pid else item for item in value)

    return Change(keys, list(map(with_our_pid, values)), removed)
