"""Turns records into objects in two steps: build all that is new, then update what was there."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.introspection import ATOMS
from ipycudaguard.report import wording
from ipycudaguard.state.graph.kinds import KINDS, Kind
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload, references
from ipycudaguard.state.graph.reducers import load_kinds
from ipycudaguard.state.graph.reducers.objects import HOOKED
from ipycudaguard.state.graph.table import ObjectTable

# Once one object has been updated there is no way back, so nothing in a hook stops the rest.
_HOOK_ERRORS = (Exception, SystemExit, KeyboardInterrupt)
Ask = Callable[[int], int | None]


def _out_of_resources(error: BaseException) -> bool:
    """Whether the fault lies with the machine, so that giving up one object would not help."""
    names = ("OutOfMemoryError", "AcceleratorError")
    return isinstance(error, MemoryError) or type(error).__name__ in names


class Decoder:
    """A payload on its way into this process. Nothing that existed changes before `apply`."""

    def __init__(
        self, table: ObjectTable, payload: Payload, blob_file: BlobFile, ask: Ask | None = None
    ) -> None:
        """`ask` has the other process put the next chunk of a streamed object in the file."""
        self.table, self.payload, self.blob_file, self._ask = table, payload, blob_file, ask
        self.built: list[int] = []  # children before their parents
        self._objects = table.objects
        self._refill: list[int] = []
        self._bound_early: list[str] = []
        self._batched, self._ran_hooks = len(table.plain.objects), False

    def stage(self) -> None:
        try:
            self._stage()
        finally:
            self._unbind()

    def _unbind(self) -> None:
        while self._bound_early:
            self.table.namespace.pop(self._bound_early.pop(), None)

    def _stage(self) -> None:
        payload = self.payload
        payload.restore_constants()
        self.table.received_constants |= payload.constants
        self.table.require(payload.updates)
        self._build_batches()
        roots = zip(payload.labels, payload.values, strict=True)
        starts: list[tuple[int | str, int]]
        starts = [(label, index) for label, value in roots for index in references([value])]
        for index in filter(payload.records.__contains__, payload.updates):
            starts += [(index, child) for child in references(payload.records[index][2])]
        for parent, index in itertools.chain(starts, zip(itertools.repeat(""), payload.records)):
            if index not in self._objects:
                self._build(parent, index)
            elif parent and isinstance(parent, str) and index in payload.records:
                self.table.parents[index] = parent  # a name is the shortest path
        self._fill_again()

    def _build_batches(self) -> None:
        batches = self.payload.batches
        for _, holder, _, *parts in batches:
            for index in references([part for part in parts if type(part) is dict]):
                if index not in self._objects:
                    self._build(holder, index)
        self.table.plain.build(batches, self._decode_group)

    def apply(self, around_hooks: Callable[[], Any] = contextlib.nullcontext) -> list[Any]:
        """Update the objects that changed, in place, and return the payload's values."""
        for index in self.payload.updates:
            try:
                if index in self.payload.records:
                    hooked = self._kind(index) is HOOKED
                    with around_hooks() if hooked else contextlib.nullcontext():
                        self._now(functools.partial(self._fill, index))
                self._load(index, self.table.owners.get(index))
            except _HOOK_ERRORS as error:
                self.table.note_at(index, "update-failed", reason=summary(error))
        self._fill_again()
        self._unbind()
        if self._ran_hooks:  # What a hook has done to its own state is no change by the cell.
            self.table.plain.mark(self._batched)
        for index in self.built:
            if index not in self.table.failures and (set_path := self._kind(index).set_path):
                set_path(self._objects[index], functools.partial(self.table.path, index))
        return self._decode(self.payload.values)

    def _build(self, parent: int | str, start: int) -> None:
        if self._is_known(start):
            return
        stack = [self._visit(parent, start)]
        limit = 2 * len(self.payload.records) + 2
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif len(stack) > limit:
                raise RecursionError("an object's pickle hook needs the object to make itself")
            elif not self._is_known(step[1]):
                stack.append(self._visit(*step))

    def _is_known(self, index: int) -> bool:
        """Whether the object came in a batch or an earlier payload, and so needs no building."""
        if index in self.payload.records:
            return False
        self.table.require([index])
        if index not in self._objects:
            self._give_up(index, LookupError("the cell has let go of it"))
        return True

    def _visit(self, parent: int | str, index: int) -> Iterator[tuple[int | str, int]]:
        """Build one object, yielding each that must be built first."""
        objects, table = self._objects, self.table
        name, args, content = self.payload.records[index]
        table.parents.setdefault(index, parent)
        yield from ((index, child) for child in references(args) if child not in objects)
        if index in objects:  # a cycle through a mutable argument has led back here
            return
        kind = self._kind(index)
        failures = self.table.failures
        broken = [failures[child] for child in references(args) if child in failures]
        if broken and name != "tuple":  # a stand-in cannot serve as a class or a constructor
            self._give_up(index, LookupError(f"it is made from one that failed: {broken[0]}"))
            return
        make = self.table.makers.get(name, kind.make)
        if index in table.ready:
            make = lambda *args: table.ready.pop(index)  # noqa: E731
        try:
            yield from self._with_globals(lambda: table.put(index, make(*self._decode(args))))
        except Exception as error:
            self._give_up(index, error)
            return
        self.table.record_kind(index, kind)
        if content is not None:
            yield from ((index, child) for child in references(content) if child not in objects)
            try:
                yield from self._with_globals(lambda: self._fill(index))
            except Exception as error:
                self._give_up(index, error)
                return
        if kind.memory:
            self.table.owners[index] = kind
            self._load(index, kind)
        table.record_address(index, kind)
        self.built.append(index)

    def _now(self, step: Callable[[], None]) -> None:
        for parent, needed in self._with_globals(step):
            self._build(parent, needed)

    def _with_globals(self, step: Callable[[], None]) -> Iterator[tuple[int | str, int]]:
        """A notebook's pickle hook or `__hash__` may read a variable that is in this payload."""
        namespace = self.table.namespace
        while True:
            try:
                return step()
            except NameError as error:
                name = error.name
                if name not in self.payload.labels or name in namespace:
                    raise
            value = [self.payload.values[self.payload.labels.index(name)]]
            yield from ((name, i) for i in references(value) if i not in self._objects)
            self._bound_early.append(name)
            (namespace[name],) = self._decode(value)

    def _fill(self, index: int) -> None:
        kind, content = self._kind(index), self.payload.records[index][2]
        keys = content[0] if kind.hashed and content else None
        if type(keys) in (list, dict) and not _is_atoms(keys):
            self._refill.append(index)
            with contextlib.suppress(Exception):  # a key in a cycle may not be hashable yet
                self._write(index)
        else:
            self._write(index)

    def _write(self, index: int) -> None:
        kind, content = self._kind(index), self.payload.records[index][2]
        if kind.fill and content is not None:
            missing = kind.fill(self._objects[index], *self._decode(content))
            if kind is HOOKED and missing:
                self.table.note_at(index, "hook-dropped", names=wording.names(missing))

    def _fill_again(self) -> None:
        for index in self._refill:
            try:
                self._now(functools.partial(self._write, index))
            except _HOOK_ERRORS as error:
                self.table.note_at(index, "update-failed", reason=summary(error))
        self._refill.clear()

    def _load(self, index: int, kind: Kind | None) -> None:
        if kind and kind.memory and (blob := self.payload.blobs.get(index)):
            memory = kind.memory(self._objects[index])
            ask = self._ask and functools.partial(self._ask, index)
            self.table.digests[index] = self.blob_file.get(blob, memory, ask)

    def _give_up(self, index: int, error: Exception) -> None:
        if _out_of_resources(error):
            raise error
        if index in self._objects:
            self.table.never_finalize(self._objects[index])
            self.table.evict(index)
        self.table.failures[index] = summary(error)
        self.table.put(index, self.table.substitute(index))
        self.built.append(index)

    def _kind(self, index: int) -> Kind:
        name = self.payload.records[index][0]
        if name not in KINDS:
            load_kinds(name)
        self._ran_hooks |= name == HOOKED.name
        return KINDS[name]

    def _decode(self, encoded: list[Any]) -> list[Any]:
        objects = self._objects
        return [
            objects[v[0]] if type(v) is tuple else v if type(v) in ATOMS else self._decode_group(v)
            for v in encoded
        ]

    def _decode_group(self, encoded: Any) -> list[Any]:
        if type(encoded) is dict:
            return self.table.plain.expand(encoded, self._decode_group(encoded["others"]))
        return encoded[:] if _is_atoms(encoded) else self._decode(encoded)


def _is_atoms(encoded: Any) -> bool:
    return type(encoded) is list and ATOMS.issuperset(map(type, encoded))
