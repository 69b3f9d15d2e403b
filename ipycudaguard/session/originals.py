"""The kernel's objects for one cell: which of them the cell can reach, and their snapshot."""

from __future__ import annotations

import os
import re
import threading
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import xxhash

from ipycudaguard.session.libraries import Comparison
from ipycudaguard.state import patches, settings
from ipycudaguard.state.atlas import Atlas
from ipycudaguard.state.calls import PROXY
from ipycudaguard.state.decode import Parcel
from ipycudaguard.state.encode import Probe, Walk, canonical
from ipycudaguard.state.kinds import Description, Inline, Record, Unmovable, is_a
from ipycudaguard.state.lost import WAY_OUT
from ipycudaguard.state.memory import Arena, Blob
from ipycudaguard.state.provenance import COMPILER_GLOBALS, home, is_own, is_users
from ipycudaguard.state.reach import Mentions, mentions
from ipycudaguard.state.replica import Replica
from ipycudaguard.state.watch import MISSING, Path, fingerprint
from ipycudaguard.worker.messages import Bindings
from ipycudaguard.worker.proxy import SPECIAL_METHODS

# IPython's record of inputs and outputs, which holds on to every result.
BOOKKEEPING = re.compile(
    r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|__\w+__|_exit_code|"
    + ".*|".join(COMPILER_GLOBALS)
    + ".*"
)
_STREAMED = 1 << 20
SHELL_BUILTINS = ("get_ipython", "exit", "quit", "open")
SET_ORDER = (
    "is a set of strings, which the worker may iterate in another order than the kernel. Use "
    "`sorted(...)` where the order matters."
)


def user_threads() -> list[Any]:
    """The kernel's threads that run the user's code, and their functions."""
    found = ((thread, getattr(thread, "_target", None)) for thread in threading.enumerate())
    return [part for pair in found for part in pair if fingerprint(part)[1] == "__main__"]


class Originals(Replica):
    stays = True

    def __init__(self, atlas: Atlas) -> None:
        super().__init__(atlas)
        self.namespace: dict[str, Any] = atlas.specials["namespace"]
        # Each variable as the worker has it.
        self.sent: dict[str, Any] = {}
        self.own_modules: set[str] = set()
        self._streams: dict[int, Iterator[int | None]] = {}
        self._as_sent: dict[int, Record] = {}

    def stand_in(self, value: object, unmovable: Unmovable) -> Description:
        cls = type(value)
        methods = (name for name in SPECIAL_METHODS if any(name in vars(c) for c in cls.__mro__))
        named = next(filter(None, map(self.atlas.name, cls.__mro__)))
        index = self.table.indexes.get(id(value), -1)
        return Description(PROXY, (index, cls.__name__, Inline(named), Inline(methods)))

    def substitute(self, index: int) -> object:
        reason = self.failures[index]
        self.notes.append((index, f"{{}} could not be rebuilt in the kernel ({reason}). {WAY_OUT}"))
        return super().substitute(index)

    def stow(self, walk: Walk, parcel: Parcel, arena: Arena) -> None:
        super().stow(walk, parcel, arena)
        if user_threads():
            self._as_sent |= walk.records

    def offer(self, walk: Walk, parcel: Parcel, arena: Arena) -> None:
        """Like `stow`, but large blocks wait until the worker asks for them with `advance`."""
        window = arena.reserve_window()
        for index in list(walk.owners):
            if (memory := self.memory(index)).size >= _STREAMED:
                del walk.owners[index]
                parcel.blobs[index] = Blob(window, memory.size, None)
                self._streams[index] = arena.stream(memory, window)
        self.stow(walk, parcel, arena)

    def advance(self, index: int) -> int | None:
        self.digests[index] = digest = next(self._streams[index])
        if digest is not None:
            del self._streams[index]
        return digest

    def drifted(self, index: int) -> bool:
        """Whether a thread in the kernel has changed a container since it was sent. Asked once."""
        kind, _, content = self._as_sent.pop(index, ("", [], None))
        if kind not in ("list", "dict", "set"):
            return False
        probe = Probe(self)
        now = probe.encode(probe.describe(self.table.objects[index]).content or ())
        return canonical(now) != canonical(content)

    def sizes(self, indexes: Any) -> Counter[str]:
        """The bytes of tensors and arrays, by the variable that reaches them first."""
        sizes: Counter[str] = Counter()
        for index in indexes:
            sizes[self.table.root(index)] += self.memory(index).size
        return sizes

    def release(self) -> None:
        """Hold nothing, even if a traceback still holds this object."""
        self.table.objects.clear()
        vars(self).clear()


class Shipment:
    """Gathers variables, and all that their code names in turn, into one parcel."""

    def __init__(self, originals: Originals, comparison: Comparison) -> None:
        self.originals, self.comparison = originals, comparison
        self.namespace, self.atlas = originals.namespace, originals.atlas
        self.walk, self.parcel, self.bindings = Walk(originals), Parcel(), Bindings()
        self.atlas.on_own_module = self._own_module
        self._deleted: set[str] = set()
        self._variables: list[int] = []
        self._bound: list[int] = []

    def reach(self, found: Mentions, but: frozenset[str] | set[str] = frozenset()) -> None:
        names = (found.read - but) | {w for w in found.words if found.reads_text or self._light(w)}
        if found.everything:
            names |= {name for name in self.namespace if not BOOKKEEPING.fullmatch(name)}
        for name in sorted(names):
            self.variable(name)
        self._deleted |= found.deleted
        for module in sorted(found.imports):
            for loaded in filter(is_own, self.atlas.watch.modules()):
                if f"{loaded}.".startswith(f"{module}.") or module.startswith(f"{loaded}."):
                    self._own_module(loaded)

    def variable(self, name: str) -> None:
        value = self.namespace.get(name, MISSING)
        shell = self.atlas.specials["shell"]
        stock = name in SHELL_BUILTINS and shell.user_ns_hidden.get(name) is value
        if value is MISSING or stock or name in self.originals.sent:
            return
        self.originals.sent[name] = value
        self.bindings.variables[name] = self._add(name, value)
        if self.atlas.special(value) in ("namespace", "main", "shell"):
            self.reach(Mentions(everything=True))
        elif type(value) in (set, frozenset) and _order_depends_on_process(value):
            self.walk.note(value, f"{{}} {SET_ORDER}")

    def slots(self, paths: list[Path]) -> None:
        for path in paths:
            if path not in self.bindings.slots:
                value = patches.read(path)
                at = None if value is MISSING else self._add(".".join(path), value)
                self.bindings.slots[path] = at

    def assignments(self, wanted: set[patches.Target]) -> None:
        """Add what the notebook's cells have assigned to in libraries."""
        found = sorted(patches.assigned(wanted, self.namespace, self.atlas))
        self.atlas.differing.update(path for path, inside in found if not inside)
        self.slots([path for path, inside in found if not inside])
        for path in (path for path, inside in found if inside):
            self._add(".".join(path), patches.read(path))

    def mark_variables(self) -> None:
        """What has been gathered up to here is what `digest` covers."""
        self.walk.drain(self._observe)
        self._variables = list(self.walk.records)
        self._bound = list(self.bindings.variables.values())

    def settings(self, overrides: dict[str, Any]) -> None:
        for name, value in (settings.capture(settings.LATE) | overrides).items():
            self.bindings.settings[name] = self._add(name, settings.freeze(value))

    def finish(self) -> None:
        self.walk.drain(self._observe)
        unsent = self._deleted - self.originals.sent.keys()
        self.bindings.deleted = sorted(unsent & self.namespace.keys())
        self.originals.owners |= self.walk.owners

    def digest(self) -> int:
        """Of the variables' state as it was sent, to tell whether a replay starts from it too."""
        records, digests = self.parcel.records, self.originals.digests
        hasher = xxhash.xxh3_128()
        for at in self._bound:
            hasher.update(canonical(self.parcel.values[at]))
        for index in self._variables:
            hasher.update(canonical((records[index], digests.get(index))))
        return hasher.intdigest()

    def _add(self, label: str, value: object) -> int:
        return self.parcel.add(label, self.walk.root(label, value))

    def _light(self, name: str) -> bool:
        """Whether a variable costs nothing to send, in case a library looks it up by name."""
        value = self.namespace.get(name, MISSING)
        if is_a(value, types.ModuleType):
            return not is_own(value.__name__)
        return type(value) in (bool, int, float) or (is_a(value, type) and not is_users(value))

    def _observe(self, value: Any, description: Description) -> None:
        if type(value) is types.FunctionType and not description.kind.by_reference:
            if value.__globals__ is self.namespace:
                self.reach(mentions(value.__code__))
            elif is_own(home(value)):
                self._own_module(home(value))

    def _own_module(self, name: str) -> None:
        known = self.originals.own_modules
        if name not in known:
            names = [module for module in patches.own_imports(name) if module not in known]
            known.update(names)
            differing, patched = self.comparison.own(names)
            self.atlas.differing |= differing
            self.slots(patched)


def _order_depends_on_process(members: set[Any]) -> bool:
    fixed = os.environ.get("PYTHONHASHSEED", "").isdigit()
    return len(members) > 1 and type(next(iter(members))) is str and not fixed
