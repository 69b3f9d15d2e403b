"""Finds plain data: lists, dicts and tuples that hold only atoms and each other.

Nothing else may be in a batch. Building one then needs no object's hook, and no hook can meet a
container that is still empty.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import is_
from typing import Any

from ipycudaguard.introspection import ATOMS
from ipycudaguard.state.graph import batches
from ipycudaguard.state.graph.batches import CLASSES, Batch
from ipycudaguard.state.graph.plain import FIRST_INDEX, BatchRecord, Column
from ipycudaguard.state.graph.reducers.containers import has_addresses
from ipycudaguard.state.graph.table import ObjectTable

# For fewer containers than this, a batch costs more than their own records.
FEWEST = 32
# The size of a batch. Its containers stay in the processor's cache from one pass to the next.
_MOST = 4096
_DEEPEST = 32
_CONTAINERS = frozenset(CLASSES.values())
_PLAIN = ATOMS | _CONTAINERS

Encode = Callable[[Sequence[Any]], list[Any]]
Found = list[tuple[list[Any], Batch]]


def column(table: ObjectTable, values: Sequence[Any], encode: Encode) -> Column | None:
    """Encode the values as a column, if any of them have crossed in batches."""
    if not table.plain.objects or _CONTAINERS.isdisjoint(map(type, values)):
        return None
    numbers = table.plain.numbers(values)
    if (others := numbers < 0).all():
        return None
    mask = others.tobytes()
    rest = list(compress(values, mask)) if others.any() else []
    encoded = rest if ATOMS.issuperset(map(type, rest)) else encode(rest)
    return {"mask": mask, "numbers": numbers[~others].tobytes(), "others": encoded}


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
            for members, batch in reversed(found):
                self.table.plain.add(members, holder, batch)
            for _, batch in reversed(found):
                parts = (self._encode(part, encode) for part in (batch.keys, batch.values))
                self.records.append((batch.cls.__name__, holder, batch.lengths, *parts))

    def forget(self) -> None:
        """Let go of the containers that were set apart, which have their own records by now."""
        self._apart, self._flat = {}, {}

    def _encode(self, values: list[Any], encode: Encode) -> Any:
        if ATOMS.issuperset(map(type, values)):
            return values
        return column(self.table, values, encode) or encode(values)

    def _explore(self, starts: list[Any]) -> Found | None:
        """The batches that these reach, level by level, or None if some must stay out."""
        found: Found = []
        seen: set[int] = set()
        unfit: list[int] = []
        level, depth = self._fresh(starts, seen), 0
        while level:
            seen.update(map(id, level))
            children, first = list[Any](), len(found)
            for cls in CLASSES.values():
                alike = list(compress(level, map(is_, map(type, level), repeat(cls))))
                for at in range(0, len(alike), _MOST):
                    found.append((members := alike[at : at + _MOST], batches.read(cls, members)))
            inside = [_containers(b.keys) + _containers(b.values) for _, b in found[first:]]
            for held in inside:
                children += held
            level = self._fresh(children, seen)
            for (members, batch), held in zip(found[first:], inside, strict=True):
                if not self._fits(batch.cls, batch.keys, batch.values, held, seen):
                    rows = zip(members, batch.rows(), strict=True)
                    unfit += (
                        id(member)
                        for member, (keys, values) in rows
                        if not self._fits(batch.cls, keys, values, _containers(keys + values), seen)
                    )
            if (depth := depth + 1) == _DEEPEST:
                self._apart.update(zip(map(id, level), level, strict=True))
                unfit += map(id, level)
                break
        if not unfit:
            return found
        self._set_apart(unfit, found)
        return None

    def _fresh(self, containers: list[Any], seen: set[int]) -> list[Any]:
        """Those that are new, each once. One that has a name or an index is set apart."""
        table, by_id = self.table, dict(zip(map(id, containers), containers, strict=True))
        for address in seen.intersection(by_id):
            del by_id[address]
        known = table.indexes, table.unheld, table.resolver.watcher.index, self._apart
        taken = {id(value) for value in table.resolver.specials.values()} & by_id.keys()
        for address in taken.union(*(by_id.keys() & ids.keys() for ids in known)):
            value = by_id.pop(address)
            if address not in self._apart and table.indexes.get(address, 0) < FIRST_INDEX:
                self._apart[address] = value
                if _is_flat(value):
                    self._flat[address] = value
        fresh = list(by_id.values())
        if fresh and table.plain.objects:
            return list(compress(fresh, (table.plain.numbers(fresh) < 0).tobytes()))
        return fresh

    def _fits(
        self, cls: type, keys: list[Any], values: list[Any], held: list[Any], seen: set[int]
    ) -> bool:
        """Whether this content may be in a batch. `held` has the containers in it."""
        types = _PLAIN.issuperset(map(type, keys)) and _PLAIN.issuperset(map(type, values))
        if not types or has_addresses(keys):
            return False
        if not self._apart.keys() & map(id, held) <= self._flat.keys():
            return False
        # Tuples are made from the deepest level up, so one cannot hold a tuple of its own level.
        return cls is not tuple or seen.isdisjoint(id(v) for v in held if type(v) is tuple)

    def _set_apart(self, unfit: list[int], found: Found) -> None:
        """Whatever holds a container that must stay out, stays out too."""
        by_id, holders = dict[int, Any](), defaultdict[int, list[int]](list)
        for members, batch in found:
            by_id.update(zip(map(id, members), members, strict=True))
            if _containers(batch.keys) or _containers(batch.values):
                for member, (keys, values) in zip(members, batch.rows(), strict=True):
                    for child in _containers(keys + values):
                        holders[id(child)].append(id(member))
        while unfit:
            if (address := unfit.pop()) in by_id:
                self._apart[address] = by_id.pop(address)
            unfit += holders.pop(address, ())


def _containers(values: Iterable[Any]) -> list[Any]:
    if ATOMS.issuperset(map(type, values)):
        return []
    return list(compress(values, map(_CONTAINERS.__contains__, map(type, values))))


def _is_flat(value: Any) -> bool:
    keys, values = (list(value), value.values()) if type(value) is dict else ([], value)
    return ATOMS.issuperset(map(type, [*keys, *values])) and not has_addresses(keys)
