"""Finds plain data: lists, dicts and tuples that hold only atoms and each other.

Nothing else may be in a batch. Building one then needs no object's hook, and no hook can meet a
container that is still empty.
"""

import functools
import marshal
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from operator import eq, is_, length_hint
from typing import Any, NamedTuple

from ipycudaguard.introspection import ATOMS
from ipycudaguard.state.graph import batches
from ipycudaguard.state.graph.batches import CLASSES, Batch, BatchRecord, Column, addresses
from ipycudaguard.state.graph.reducers.containers import has_addresses
from ipycudaguard.state.graph.table import ObjectTable

# For fewer containers than this, a batch costs more than their own records.
FEWEST = 32
# The size of a batch. Its containers stay in the processor's cache from one pass to the next.
_MOST = 4096
_DEEPEST, _SHORT = 32, 32
_CONTAINERS = frozenset(CLASSES.values())
_PLAIN = ATOMS | _CONTAINERS

Encode = Callable[[Sequence[Any]], list[Any]]


def column(table: ObjectTable, values: Sequence[Any], encode: Encode) -> Column | None:
    """Encode the values as a column, if any of them have been sent in batches."""
    if not table.plain.objects or _CONTAINERS.isdisjoint(map(type, values)):
        return None
    numbers = table.plain.numbers(addresses(values))
    if (others := numbers < 0).all():
        return None
    mask = others.tobytes()
    rest = list(compress(values, mask)) if others.any() else []
    encoded = rest if ATOMS.issuperset(map(type, rest)) else encode(rest)
    return {"mask": mask, "numbers": numbers[~others].tobytes(), "others": encoded}


class _Read(NamedTuple):
    """Some containers and their content, with the values' classes and the containers inside."""

    members: list[Any]
    batch: Batch
    classes: set[type]
    held: list[Any]


def _read(cls: type, members: list[Any]) -> _Read:
    batch = batches.read(cls, members)
    return _Read(members, batch, *_survey(batch.keys, batch.values))


def _survey(keys: list[Any], values: list[Any]) -> tuple[set[type], list[Any]]:
    classes = set(map(type, values))
    is_flat = classes <= ATOMS and ATOMS.issuperset(map(type, keys))
    return classes, [] if is_flat else _containers(keys + values)


class Batcher:
    """Numbers the plain data that one encoder meets, and describes it in `records`."""

    def __init__(self, table: ObjectTable) -> None:
        self.table = table
        self.records: list[BatchRecord] = []
        # By id, the containers that need records of their own, and those of them that a batch may
        # refer to even so. They are held, so that no id is reused.
        self._apart: dict[int, Any] = {}
        self._flat: dict[int, Any] = {}

    def add(self, values: Sequence[Any], holder: int | str, encode: Encode) -> None:
        if len(starts := _containers(values)) < FEWEST:
            return
        for at in range(0, len(starts), _MOST):
            while (found := self._explore(starts[at : at + _MOST])) is None:
                pass  # Each failed try sets some containers apart.
            for read in reversed(found):
                sent = read.batch if self.table.marks_batches else None
                self.table.plain.add(read.members, holder, sent)
            for _, (cls, lengths, keys, items), classes, held in reversed(found):
                sent_keys = self._encode(keys, encode)
                sent_items = self._encode(items, encode) if held else self._packed(items, classes)
                self.records.append((cls.__name__, holder, lengths, sent_keys, sent_items))

    def forget(self) -> None:
        """Let go of the containers that were set apart, which have their own records by now."""
        self._apart, self._flat = {}, {}

    def _encode(self, values: list[Any], encode: Encode) -> Any:
        if ATOMS.issuperset(map(type, values)):
            return values
        made = column(self.table, values, encode)
        return made or {"mask": b"\1" * len(values), "numbers": b"", "others": encode(values)}

    @functools.cached_property
    def _constants(self) -> Any:
        return addresses(list(self.table.constants().values()))

    def _packed(self, atoms: list[Any], classes: set[type]) -> list[Any] | bytes:
        """Marshalled alone, atoms take far less memory, but share nothing with any others.

        That would multiply a long text, make rows with the same NaN unequal, and copy a constant.
        """
        import numpy as np

        has_text = not classes.isdisjoint((str, bytes))
        if has_text and sum(map(length_hint, atoms)) > _SHORT * len(atoms):
            return atoms
        if not classes.isdisjoint((float, complex)) and not all(map(eq, atoms, atoms)):
            return atoms
        return atoms if np.isin(self._constants, addresses(atoms)).any() else marshal.dumps(atoms)

    def _explore(self, starts: list[Any]) -> list[_Read] | None:
        """The batches that these reach, level by level, or None if some must stay out."""
        found: list[_Read] = []
        seen: set[int] = set()
        unfit: list[int] = []
        level = self._fresh(starts, seen)
        for _ in range(_DEEPEST):
            if not level:
                break
            seen.update(level)
            reads = [_read(cls, members) for cls, members in _by_class(list(level.values()))]
            level = self._fresh([child for read in reads for child in read.held], seen)
            for members, batch, classes, held in reads:
                if not self._fits(batch.cls, batch.keys, classes, held, seen):
                    unfit += (
                        id(member)
                        for member, (keys, values) in zip(members, batch.rows(), strict=True)
                        if not self._fits(batch.cls, keys, *_survey(keys, values), seen)
                    )
            found += reads
        self._apart |= level
        if not (unfit or level):
            return found
        self._set_apart([*unfit, *level], found)
        return None

    def _fresh(self, containers: list[Any], seen: set[int]) -> dict[int, Any]:
        """By id, those that are new. One that has a name or an index is set apart."""
        if not containers:
            return {}
        table, ids = self.table, addresses(containers)
        pairs = zip(ids.tolist(), containers, strict=True)
        fresh = dict(compress(pairs, (table.plain.numbers(ids) < 0).tobytes()))
        for address in fresh.keys() & seen:
            del fresh[address]
        specials = dict.fromkeys(map(id, table.resolver.specials.values()))
        known = table.indexes, table.released, table.resolver.watcher.index, self._apart, specials
        for address in set[int]().union(*(fresh.keys() & taken.keys() for taken in known)):
            value = fresh.pop(address)
            if address not in self._apart:
                self._apart[address] = value
                if _is_flat(value):
                    self._flat[address] = value
        return fresh

    def _fits(
        self, cls: type, keys: list[Any], classes: set[type], held: list[Any], seen: set[int]
    ) -> bool:
        """Whether some content may be in a batch. `held` has the containers in it."""
        if not (classes <= _PLAIN and _PLAIN.issuperset(map(type, keys))) or has_addresses(keys):
            return False
        if held and not self._apart.keys() & addresses(held).tolist() <= self._flat.keys():
            return False
        # Tuples are made from the deepest level up, so one cannot hold a tuple of its own level.
        return cls is not tuple or seen.isdisjoint(id(v) for v in held if type(v) is tuple)

    def _set_apart(self, unfit: list[int], found: list[_Read]) -> None:
        """Whatever holds a container that must stay out, stays out too."""
        by_id, holders = dict[int, Any](), defaultdict[int, list[int]](list)
        for members, batch, _, held in found:
            by_id.update(zip(map(id, members), members, strict=True))
            if held:
                for member, (keys, values) in zip(members, batch.rows(), strict=True):
                    for child in _containers(keys + values):
                        holders[id(child)].append(id(member))
        while unfit:
            if (address := unfit.pop()) in by_id:
                self._apart[address] = by_id.pop(address)
            unfit += holders.pop(address, ())


def _by_class(containers: list[Any]) -> Iterator[tuple[type, list[Any]]]:
    classes = list(map(type, containers))
    present = list(filter(set(classes).__contains__, CLASSES.values()))
    for cls in present:
        chosen = compress(containers, map(is_, classes, repeat(cls)))
        alike = containers if len(present) == 1 else list(chosen)
        yield from ((cls, alike[at : at + _MOST]) for at in range(0, len(alike), _MOST))


def _containers(values: Sequence[Any]) -> list[Any]:
    return list(compress(values, map(_CONTAINERS.__contains__, map(type, values))))


def _is_flat(value: Any) -> bool:
    keys, values = (list(value), value.values()) if type(value) is dict else ([], value)
    return ATOMS.issuperset(map(type, [*keys, *values])) and not has_addresses(keys)
