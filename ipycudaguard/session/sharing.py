"""Serves the worker's calls on objects that stayed in the kernel.

Such an object may reach others that the worker has copies of: a widget's observer appends to a
list, a generator reads a variable. Those are brought into step before and after every call.
Tensors and models are too dear for that, so a disagreement about them is reported instead.
"""

from __future__ import annotations

import gc
import io
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ipycudaguard.session.options import GuardRefused
from ipycudaguard.session.originals import Originals, user_threads
from ipycudaguard.state import settings
from ipycudaguard.state.calls import Call, is_bulk
from ipycudaguard.state.decode import Parcel
from ipycudaguard.state.kinds import ATOMS, Inline, is_a
from ipycudaguard.state.memory import Arena
from ipycudaguard.state.provenance import home, package
from ipycudaguard.state.reach import mentions
from ipycudaguard.state.watch import MISSING
from ipycudaguard.worker.proxy import IsMethod

_UNGUARDED = (
    "{} cannot move, so it worked on tensors in the kernel, unguarded. `%%cudaguard --inline` "
    "checks such calls."
)
_MOST_SHARED = 500
_MOST_EXPLORED = 200_000
# The way through these leads to the whole kernel.
_WALLS = {"IPython", "ipykernel", "comm", "jupyter_client", "zmq", "asyncio", "tornado", "logging"}


class Sharing:
    def __init__(
        self,
        originals: Originals,
        outbound: Arena,
        inbound: Arena,
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.originals, self.outbound, self.inbound = originals, outbound, inbound
        self.interruptible = interruptible
        self.lent: set[int] = set()
        self.used: dict[int, None] = {}
        self._shared: dict[int, None] = {}
        self._names: set[str] = set()
        # What each kernel object reaches that is not kept in step, and tensors' versions then.
        self._unshared: dict[int | None, dict[int, int | None]] = {}
        self._arguments: list[Any] = []
        self._start: int | None = None

    def share(self, index: int | None, parcel: Parcel) -> tuple[list[int], list[str], bool]:
        """Take a call's shared arguments. Say what to keep in step, random streams included."""
        self._arguments = self._receive(parcel)
        target = None if index is None else self.originals.table.objects[index]
        silent = target is None or is_a(target, io.IOBase) or hasattr(type(target), "comm")
        return *self._explore(index, [target, *self._arguments, *user_threads()]), not silent

    def call(
        self,
        index: int | None,
        operation: str,
        name: str,
        own: Parcel,
        updates: Parcel,
        random: dict[str, Any],
    ) -> tuple[Parcel, Parcel, dict[str, Any], list[str], tuple[list[int], list[str]]]:
        originals, call = self.originals, Call(self.originals)
        rebound = dict(zip(updates.labels, self._receive(updates), strict=True))
        originals.namespace.update(rebound)
        originals.sent.update(rebound)
        call.shared += self._arguments
        self._arguments = []
        ((args, kwargs),), copied = call.unpack(own, self.inbound)
        call.mark(copied)
        ours = random and settings.capture(settings.RANDOM)
        settings.apply(settings.RANDOM, random)
        try:
            with self.interruptible():
                raised, result = False, self._perform(index, operation, name, args, kwargs)
        except BaseException as error:
            raised, result = True, error.with_traceback(None)
        random = random and settings.capture(settings.RANDOM)
        settings.apply(settings.RANDOM, ours)  # they are the cell's, until it commits

        if self._start is not None:  # the worker has read the last call's bytes
            self.outbound.end = self._start
        self._start, given = self.outbound.end, len(call.shared)
        if operation == "get" and not raised and _may_be_mutated(result):
            call.pinned = id(result)
        mutated = call.changes(copied, with_bytes=True).updated
        own = call.pack([("", Inline((raised, result)))], self.outbound, mutated)
        results = call.shared[given:]
        roots = [
            (variable, value)
            for variable in self._names
            if (value := originals.namespace.get(variable, MISSING)) is not MISSING
            and value is not originals.sent.get(variable, value)
        ]
        originals.sent.update(roots)
        changed = originals.changes(self._shared, with_bytes=True).updated
        parcel = originals.pack(
            [*roots, *(("", value) for value in results)], self.outbound, changed
        )
        originals.mark(changed)
        fresh = [originals.table.objects[i] for i in parcel.records if i not in changed]
        for new in parcel.records.keys() - changed:
            if not originals.table.parents[new] and index is not None:
                originals.table.parents[new] = index
        copies = [value for value in fresh if id(value) in originals.copied]
        return (
            parcel,
            own,
            random,
            [variable for variable, _ in roots],
            self._explore(index, copies),
        )

    def stale(self, changed_by_cell: Iterable[int]) -> list[str]:
        """A sentence for each kernel object that worked on other values than the cell did."""
        table, changed, said = self.originals.table, set(changed_by_cell), []
        for index in self.used:
            for other, version in self._unshared.get(index, {}).items():
                if other in changed or version != _version(table.objects[other]):
                    said.append(
                        f"`{table.path(index)}` runs in the kernel, and `{table.root(other)}` "
                        "changed during the cell on one side only, so the result may differ from "
                        "a plain cell's. Create both in the cell, or use `%%cudaguard --inline`."
                    )
                    break
        return said

    def not_rolled_back(self) -> list[str]:
        table = self.originals.table
        roots = {table.root(index) for index in (*self.used, *(self._shared if self.used else ()))}
        return sorted(roots & self.originals.sent.keys())

    def _receive(self, parcel: Parcel) -> list[Any]:
        values, touched = self.originals.unpack(parcel, self.inbound)
        self.originals.mark(index for index in touched if index in self._shared)
        return values

    def _perform(self, index: int | None, operation: str, name: str, args: Any, kwargs: Any) -> Any:
        if index is None:
            return args[0](*args[1:], **kwargs)
        target = self.originals.table.objects[index]
        if not self.lent.isdisjoint(self._unshared.get(index, ())):
            raise GuardRefused(
                f"`{self.originals.table.path(index)}` runs in the kernel on tensors that `--lend` "
                "has moved out. Create it in the cell, or use `%%cudaguard --inline`."
            )
        if operation == "get":
            value = getattr(target, name)
            bound = type(value) in (types.MethodType, types.BuiltinMethodType)
            return IsMethod if bound and value.__self__ is target else value
        self.used[index] = None
        if operation == "call" and any(map(is_bulk, (*args, *kwargs.values()))):
            self.originals.notes.append((index, _UNGUARDED))
        if operation == "set":
            return setattr(target, name, *args)
        if operation == "delete":
            return delattr(target, name)
        return (target if operation == "call" else getattr(target, name))(*args, **kwargs)

    def _explore(self, index: int | None, starts: list[Any]) -> tuple[list[int], list[str]]:
        originals, table = self.originals, self.originals.table
        unshared, names = self._unshared.setdefault(index, {}), set[str]()
        shared: list[int] = []
        queue, seen = deque((start, False) for start in starts), set(map(id, starts))
        while queue and len(seen) < _MOST_EXPLORED:
            value, bulk = queue.popleft()
            bulk = bulk or (type(value) not in (list, dict, tuple) and is_bulk(value))
            if id(value) in originals.copied and (at := table.indexes.get(id(value))) is not None:
                if bulk or len(shared) >= _MOST_SHARED:
                    unshared.setdefault(at, _version(value))
                elif at not in self._shared:
                    shared.append(at)
            for child in self._children(value, names):
                if id(child) not in seen and type(child) not in ATOMS:
                    seen.add(id(child))
                    queue.append((child, bulk))
        self._shared.update(dict.fromkeys(shared))
        self._names |= names
        originals.mark(shared)
        for at in filter(originals.drifted, shared):  # so that it counts as changed
            originals.signatures[at] = originals.signatures[at]._replace(content=-1)
        return shared, sorted(names)

    def _children(self, value: Any, names: set[str]) -> Iterator[Any]:
        atlas, namespace = self.originals.atlas, self.originals.namespace
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            found = mentions(value.__code__)
            names |= found.read | found.stored
            yield from (namespace.get(name) for name in found.read)
        if atlas.special(value) or is_a(value, (types.ModuleType, types.CodeType)):
            return
        if id(value) in atlas.watch.index or (is_a(value, type) and home(value) != "__main__"):
            return
        if package(home(value)) not in _WALLS:
            yield from gc.get_referents(value)
            if _version(value) is not None and id(value) in self.originals.copied:
                yield from _storage(value)


def _version(value: Any) -> int | None:
    if not any(base.__name__ == "TensorBase" for base in type(value).__mro__):
        return None
    return 0 if value.is_inference() else int(value._version)


def _storage(tensor: Any) -> list[Any]:
    try:
        return [tensor.untyped_storage()]
    except (NotImplementedError, RuntimeError):  # sparse tensors have none
        return []


def _may_be_mutated(value: object) -> bool:
    return type(value) not in ATOMS and value is not IsMethod
