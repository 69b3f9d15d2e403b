"""Turns records into objects in two steps: build all that is new, then update what was there."""

from __future__ import annotations

import contextlib
import functools
import itertools
import marshal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.state.kinds import KINDS, Kind, Record
from ipycudaguard.state.memory import Arena, Blob
from ipycudaguard.state.reducers import load_kinds
from ipycudaguard.state.reducers.objects import HOOKED

if TYPE_CHECKING:
    from ipycudaguard.state.replica import Replica

# Once one object has been updated there is no way back, so nothing in a hook stops the rest.
_HOOK_ERRORS = (Exception, SystemExit, KeyboardInterrupt)
_SPENT: dict[str, Record] = {name: (name, [], None) for name in ("dict", "list")}


@dataclass
class Parcel:
    """Encoded values, the objects that they need, and new states for objects already sent."""

    values: list[Any] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    records: dict[int, Record] = field(default_factory=dict)
    updates: list[int] = field(default_factory=list)
    blobs: dict[int, Blob] = field(default_factory=dict)

    def add(self, label: str, encoded: Any) -> int:
        """Returns the value's position."""
        self.labels.append(label)
        self.values.append(encoded)
        return len(self.values) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle would memoize every record, in a table that outgrows the processor's caches."""
        rest = (self.labels, self.updates, self.blobs)
        try:
            return _unmarshal, (marshal.dumps((self.values, self.records)), *rest)
        except ValueError:  # a string of 2 GiB
            return Parcel, (self.values, self.labels, self.records, self.updates, self.blobs)


def _unmarshal(
    data: bytes, labels: list[str], updates: list[int], blobs: dict[int, Blob]
) -> Parcel:
    values, records = marshal.loads(data)
    return Parcel(values, labels, records, updates, blobs)


def references(encoded: list[Any] | None) -> Iterator[int]:
    for value in encoded or ():
        if type(value) is tuple:
            yield value[0]
        elif type(value) is list:
            yield from references(value)


def out_of_resources(error: BaseException) -> bool:
    """Whether the fault lies with the machine, so that giving up one object would not help."""
    names = ("OutOfMemoryError", "AcceleratorError")
    return isinstance(error, MemoryError) or type(error).__name__ in names


class Delivery:
    """A parcel on its way into this process. Nothing that existed changes before `apply`."""

    def __init__(self, replica: Replica, parcel: Parcel, arena: Arena) -> None:
        self.replica, self.parcel, self.arena = replica, parcel, arena
        self.built: list[int] = []  # children before their parents
        self._objects = replica.table.objects
        self._refill: list[int] = []
        self._lent: list[str] = []

    def stage(self) -> None:
        try:
            self._stage()
        finally:
            self._unbind()

    def _unbind(self) -> None:
        while self._lent:
            self.replica.atlas.specials["namespace"].pop(self._lent.pop(), None)

    def _stage(self) -> None:
        parcel = self.parcel
        starts: list[tuple[int | str, int]] = [
            (label, index)
            for label, value in zip(parcel.labels, parcel.values, strict=True)
            for index in references([value])
        ]
        for index in filter(parcel.records.__contains__, parcel.updates):
            starts += [(index, child) for child in references(parcel.records[index][2])]
        for parent, index in itertools.chain(starts, zip(itertools.repeat(""), parcel.records)):
            if index not in self._objects:
                self._build(parent, index)
            elif parent and isinstance(parent, str) and index in parcel.records:
                self.replica.table.parents[index] = parent  # a name is the shortest path
        self._fill_again()

    def apply(self, around_hooks: Callable[[], Any] = contextlib.nullcontext) -> list[Any]:
        """Update the objects that changed, in place, and return the parcel's values."""
        for index in self.parcel.updates:
            try:
                if index in self.parcel.records:
                    hooked = self._kind(index) is HOOKED
                    with around_hooks() if hooked else contextlib.nullcontext():
                        self._now(functools.partial(self._fill, index))
                self._load(index, self.replica.owners.get(index))
            except _HOOK_ERRORS as error:
                self.replica.could_not_update(index, error)
        self._fill_again()
        self._unbind()
        for index in self.built:
            christen = self._kind(index).christen
            if christen and index not in self.replica.failures:
                christen(self._objects[index], self.replica.table.path(index))
        return self._decode(self.parcel.values)

    def _build(self, parent: int | str, start: int) -> None:
        stack = [self._visit(parent, start)]
        limit = 2 * len(self.parcel.records) + 2
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif len(stack) > limit:
                raise RecursionError("an object's pickle hook needs the object to make itself")
            elif not self._build_flat(*step):
                stack.append(self._visit(*step))

    def _build_flat(self, parent: int | str, index: int) -> bool:
        """Build a list or a dict that holds only atoms, as most objects in a large graph do."""
        name, _, content = self.parcel.records[index]
        if name == "dict" and content and tuple not in map(type, content[0] + content[1]):
            value: Any = dict(zip(*content, strict=True))
        elif name == "list" and content and tuple not in map(type, content[0]):
            value = content[0][:]
        else:
            return False
        self.replica.table.parents.setdefault(index, parent)
        self.replica.table.put(index, value)
        self.replica.crossed(index, KINDS[name])
        self.built.append(index)
        if self.replica.spends_records:  # the next object reuses its memory
            self.parcel.records[index] = _SPENT[name]
        return True

    def _visit(self, parent: int | str, index: int) -> Iterator[tuple[int | str, int]]:
        """Build one object, yielding each that must be built first."""
        objects, table = self._objects, self.replica.table
        name, args, content = self.parcel.records[index]
        table.parents.setdefault(index, parent)
        yield from ((index, child) for child in references(args) if child not in objects)
        if index in objects:  # a cycle through a mutable argument has led back here
            return
        kind = self._kind(index)
        failures = self.replica.failures
        broken = [failures[child] for child in references(args) if child in failures]
        if broken and name != "tuple":  # a stand-in cannot serve as a class or a constructor
            self._give_up(index, LookupError(f"it is made from one that failed: {broken[0]}"))
            return
        make = self.replica.makers.get(name, kind.make)
        try:
            yield from self._with_globals(lambda: table.put(index, make(*self._decode(args))))
        except Exception as error:
            self._give_up(index, error)
            return
        self.replica.crossed(index, kind)
        if content is not None:
            yield from ((index, child) for child in references(content) if child not in objects)
        try:
            if content is not None:
                yield from self._with_globals(lambda: self._fill(index))
        except Exception as error:
            self._give_up(index, error)
            return
        if kind.memory:
            self.replica.owners[index] = kind
            self._load(index, kind)
        table.note_owner(index, kind)
        self.built.append(index)

    def _now(self, step: Callable[[], None]) -> None:
        for parent, needed in self._with_globals(step):
            self._build(parent, needed)

    def _with_globals(self, step: Callable[[], None]) -> Iterator[tuple[int | str, int]]:
        """A notebook's pickle hook or `__hash__` may read a variable that is in this parcel."""
        namespace = self.replica.atlas.specials["namespace"]
        while True:
            try:
                return step()
            except NameError as error:
                name = error.name
                if name not in self.parcel.labels or name in namespace:
                    raise
            value = [self.parcel.values[self.parcel.labels.index(name)]]
            yield from ((name, i) for i in references(value) if i not in self._objects)
            self._lent.append(name)
            (namespace[name],) = self._decode(value)

    def _fill(self, index: int) -> None:
        kind, content = self._kind(index), self.parcel.records[index][2]
        keys = content[0] if kind.hashed and content else None
        if type(keys) is list and tuple in map(type, keys):
            self._refill.append(index)
            with contextlib.suppress(Exception):  # a key in a cycle may not be hashable yet
                self._write(index)
        else:
            self._write(index)

    def _write(self, index: int) -> None:
        kind, content = self._kind(index), self.parcel.records[index][2]
        if kind.fill and content is not None:
            kind.fill(self._objects[index], *self._decode(content))

    def _fill_again(self) -> None:
        for index in self._refill:
            try:
                self._now(functools.partial(self._write, index))
            except _HOOK_ERRORS as error:
                self.replica.could_not_update(index, error)
        self._refill.clear()

    def _load(self, index: int, kind: Kind | None) -> None:
        if kind and kind.memory and (blob := self.parcel.blobs.get(index)):
            memory = kind.memory(self._objects[index])
            self.replica.digests[index] = self.arena.get(blob, memory, index)

    def _give_up(self, index: int, error: Exception) -> None:
        if out_of_resources(error):
            raise error
        if index in self._objects:
            self.replica.table.evict(index)
        self.replica.failures[index] = summary(error)
        self.replica.table.put(index, self.replica.substitute(index))
        self.built.append(index)

    def _kind(self, index: int) -> Kind:
        name = self.parcel.records[index][0]
        if name not in KINDS:
            load_kinds(name)
        return KINDS[name]

    def _decode(self, encoded: list[Any]) -> list[Any]:
        objects = self._objects
        return [
            objects[value[0]]
            if type(value) is tuple
            else self._decode(value)
            if type(value) is list
            else value
            for value in encoded
        ]
