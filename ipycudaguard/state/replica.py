"""One process's half of the objects that kernel and worker have in common."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.state import memory
from ipycudaguard.state.atlas import Atlas
from ipycudaguard.state.decode import Delivery, Parcel
from ipycudaguard.state.encode import Probe, Walk, canonical
from ipycudaguard.state.kinds import Description, Kind, Unmovable, is_flat
from ipycudaguard.state.lost import LOST, Lost
from ipycudaguard.state.memory import Arena
from ipycudaguard.state.reducers import ANCHORED, SPECIAL, Reducer
from ipycudaguard.state.table import Table


class Signature(NamedTuple):
    identity: int
    content: int
    has_strangers: bool


class Changes(NamedTuple):
    updated: list[int]
    # Changed in a way that cannot be applied in place. Their holders get a new object.
    replaced: list[int]


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """The collector would scan a growing graph over and over, making a move quadratic."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def type_name(value: object) -> str:
    cls = type(value)
    module = str(cls.__module__).lstrip("_")
    return cls.__name__ if module in ("builtins", "main__") else f"{module}.{cls.__name__}"


class Replica:
    """Sends, receives and compares. Subclasses decide what becomes of what cannot move."""

    # Whether this process keeps its objects after sending them, as the kernel does.
    stays = False
    # Whether a parcel is unpacked only once here, so that it may be used up.
    spends_records = False

    def __init__(self, atlas: Atlas) -> None:
        self.atlas, self.table = atlas, Table()
        self.owners: dict[int, Kind] = {}
        self.digests: dict[int, int | None] = {}
        self.signatures: dict[int, Signature] = {}
        self.reducers: dict[int, tuple[type, Reducer]] = {}
        self.copied: set[int] = set()  # by id
        self.notes: list[tuple[int, str]] = []
        self.failures: dict[int, str] = {}
        self.makers: dict[str, Callable[..., Any]] = {
            SPECIAL.name: atlas.specials.__getitem__,
            ANCHORED.name: atlas.anchor,
        }

    def crossed(self, index: int, kind: Kind) -> None:
        """Note that an object has been sent or received."""
        if not kind.by_reference:
            self.copied.add(id(self.table.objects[index]))

    def divert(self, value: object, walk: Walk) -> Description | None:
        """A description that overrides the reducers for an object that is about to be sent."""
        return None

    def stand_in(self, value: object, unmovable: Unmovable) -> Description:
        return Description(LOST, (type_name(value), unmovable.quiet))

    def substitute(self, index: int) -> object:
        """What takes the place of an object that failed to build here."""
        return Lost(self.failures[index])

    def could_not_update(self, index: int, error: BaseException) -> None:
        self.notes.append((index, f"The change to {{}} could not be applied ({summary(error)})."))

    def sentences(self) -> list[str]:
        """The notes so far, each with its object's path, once for each variable."""
        first = {(self.table.root(index), text): index for index, text in reversed(self.notes)}
        self.notes.clear()
        return [
            text.replace("{}", f"`{path}`" if (path := self.table.path(index)) else "an object", 1)
            for (_, text), index in reversed(first.items())
        ]

    def pack(
        self, roots: Iterable[tuple[str, Any]], arena: Arena, updated: Sequence[int] = ()
    ) -> Parcel:
        walk, parcel = self.outline(roots, updated)
        self.stow(walk, parcel, arena)
        return parcel

    def outline(
        self, roots: Iterable[tuple[str, Any]], updated: Sequence[int]
    ) -> tuple[Walk, Parcel]:
        """A finished walk, and a parcel that still lacks its records and bytes."""
        walk, parcel = Walk(self), Parcel(updates=list(updated))
        for label, value in roots:
            parcel.add(label, walk.root(label, value))
        for index in updated:
            walk.update(index)
        walk.drain()
        return walk, parcel

    def stow(self, walk: Walk, parcel: Parcel, arena: Arena) -> None:
        """Complete a parcel with a finished walk's records and bytes."""
        parcel.records = walk.records
        self.owners |= walk.owners
        for index in walk.owners:
            self.stow_bytes(index, parcel, arena)

    def stow_bytes(self, index: int, parcel: Parcel, arena: Arena) -> bool:
        """Add an object's bytes, unless the other side has the same."""
        if blob := arena.put(self.memory(index), unless=self.digests.get(index)):
            parcel.blobs[index], self.digests[index] = blob, blob.digest
        return blob is not None

    def memory(self, index: int) -> memory.Memory:
        find = self.owners[index].memory
        assert find
        return find(self.table.objects[index])

    def unpack(self, parcel: Parcel, arena: Arena) -> tuple[list[Any], list[int]]:
        """The parcel's values, and the indexes of the objects that it built or changed."""
        delivery = Delivery(self, parcel, arena)
        delivery.stage()
        return delivery.apply(), delivery.built + parcel.updates

    def forget(self, indexes: Iterable[int]) -> None:
        """Drop objects that were built for nothing, so that they can be built again."""
        for index in list(indexes):
            self.copied.discard(id(self.table.objects[index]))
            self.table.evict(index)
            for held in (self.table.objects, self.owners, self.digests, self.failures):
                held.pop(index, None)

    def mark(self, indexes: Iterable[int]) -> None:
        """Take these objects' present state as the one that the other side has."""
        probe = Probe(self)
        for index in indexes:
            copied = id(self.table.objects[index]) in self.copied
            if copied and (signature := self._sign(probe, index, None)):
                self.signatures[index] = signature

    def changes(self, indexes: Iterable[int], with_bytes: bool = False) -> Changes:
        """What differs from its mark. Device bytes cost a copy, so callers may leave bytes out."""
        probe, found = Probe(self), Changes([], [])
        candidates = [index for index in indexes if index in self.signatures]
        updated: set[int] = set()
        while True:
            replaced = len(found.replaced)
            for index in candidates:
                before = self.signatures.get(index)
                if before is None or (index in updated and not found.replaced):
                    continue
                now = self._sign(probe, index, before)
                assert now
                if now.identity != before.identity:
                    self.table.evict(index)
                    del self.signatures[index]
                    updated.discard(index)
                    found.replaced.append(index)
                elif now != before or (with_bytes and self._bytes_differ(index)):
                    updated.add(index)
            if len(found.replaced) == replaced:  # else their holders have changed too
                found.updated.extend(index for index in candidates if index in updated)
                return found

    def digest(self, value: object) -> int:
        return Probe(self).digest((value,))

    def _bytes_differ(self, index: int) -> bool:
        return index in self.owners and memory.digest(self.memory(index)) != self.digests[index]

    def _sign(self, probe: Probe, index: int, before: Signature | None) -> Signature | None:
        value = self.table.objects[index]
        if is_flat(value) and id(value) not in self.atlas.carried:
            return Signature(0, xxhash.xxh3_128_intdigest(canonical(value)), False)
        kind, args, content = probe.describe(value)
        if kind.by_reference:
            return before
        shallow = before is not None and not before.has_strangers
        identity = probe.digest((kind.name, *args[kind.loose :]), shallow) if args else 0
        strangers = bool(args and probe.strangers)
        state = probe.digest(content, shallow) if content else 0
        return Signature(identity, state, strangers or bool(content and probe.strangers))
