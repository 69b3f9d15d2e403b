"""The identity table: one index for each object, the same in both processes, for one cell."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from ipycudaguard.state.kinds import Kind, is_a
from ipycudaguard.state.memory import Memory


class Table:
    """Holds every object that has crossed, so that no id is reused while the cell lasts."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.indexes: dict[int, int] = {}
        self.parents: dict[int, int | str] = {}
        self.next = 0
        self._owners: list[tuple[int, int, Callable[[Any], Memory]]] = []
        self._edges: dict[int, dict[int, str]] = {}

    def put(self, index: int, value: object) -> None:
        self.objects[index] = value
        self.indexes.setdefault(id(value), index)
        if index >= self.next:
            self.next = index + 1

    def evict(self, index: int) -> None:
        """Make the object a stranger, so that it crosses again as a new one."""
        self.indexes.pop(id(self.objects[index]), None)

    def note_owner(self, index: int, kind: Kind) -> None:
        """Remember where an object's bytes lie, to recognise other objects that share them."""
        if not (locate := kind.memory or kind.extent):
            return
        memory = locate(self.objects[index])
        if memory.device == "cpu" and memory.size:
            place = bisect.bisect(self._owners, memory.address, key=lambda owner: owner[0])
            if not place or self._owners[place - 1][:2] != (memory.address, index):
                self._owners.insert(place, (memory.address, index, locate))

    def overlapping(self, value: object, address: int, size: int) -> tuple[Any, int, bool] | None:
        """Another owner of these bytes, their offset in it, and whether it has them all."""
        place = bisect.bisect(self._owners, address + size - 1, key=lambda owner: owner[0])
        for _, index, locate in reversed(self._owners[max(place - 2, 0) : place]):
            owner = self.objects.get(index, value)
            if owner is value or id(owner) not in self.indexes:
                continue
            memory = locate(owner)  # asked anew, since a storage may have moved
            offset = address - memory.address
            if -size < offset < memory.size:
                return owner, offset, offset >= 0 and offset + size <= memory.size
        return None

    def credit(self, value: object, holder: object) -> None:
        """Name an object after this holder, rather than the one that reached it first."""
        if id(value) in self.indexes and id(holder) in self.indexes:
            self.parents[self.indexes[id(value)]] = self.indexes[id(holder)]

    def root(self, index: int) -> str:
        """The label of the variable through which the object was first reached."""
        return self._ancestry(index)[0]

    def path(self, index: int) -> str:
        """How the user would write the object, as far as plain attributes and items lead."""
        text, chain = self._ancestry(index)
        above = None
        for parent, child in itertools.pairwise(chain[:13]):
            holder = self.objects.get(parent)
            if _attributes(holder) is not self.objects.get(child):
                if parent not in self._edges:
                    self._edges[parent] = _edges(holder, _attributes(above) is holder)
                if (edge := self._edges[parent].get(id(self.objects.get(child)))) is None:
                    break
                text += edge
            above = holder
        return text

    def _ancestry(self, index: int) -> tuple[str, list[int]]:
        chain: dict[int, None] = {}
        step: int | str = index
        while isinstance(step, int) and step not in chain:
            chain[step] = None
            step = self.parents.get(step, "")
        return step if isinstance(step, str) else "", list(chain)[::-1]


def _attributes(value: object) -> Any:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return NotImplemented


def _edges(holder: Any, as_attributes: bool) -> dict[int, str]:
    if is_a(holder, dict):
        items = dict.items(holder)
        if as_attributes:
            return {id(value): f".{key}" for key, value in items}
        return {id(value): f"[{key!r}]" for key, value in items if type(key) in (str, int)}
    if type(holder) in (list, tuple, deque):
        return {id(value): f"[{position}]" for position, value in enumerate(holder)}
    attributes = _attributes(holder)
    return _edges(attributes, True) if type(attributes) is dict else {}
