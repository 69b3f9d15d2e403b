"""Lets go of the worker's copies while a cell runs, so that `del` and `zero_grad` free them.

Only what `exclusive` has found may be let go. Afterwards the table takes back those that the cell
still has. If it misses one, that crosses as a new object, and nobody holds the old one to tell.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ipycudaguard.introspection import attributes, is_a
from ipycudaguard.state.graph.changes import ChangeDetector, Signature
from ipycudaguard.state.graph.kinds import Kind


class _Entry(NamedTuple):
    """What the table knew of an object. `proof` tells it from a later one at its address."""

    proof: Any
    signature: Signature
    kind: Kind | None
    owner: Kind | None


class Unheld:
    def __init__(self, detector: ChangeDetector, indexes: Iterable[int]) -> None:
        table = detector.table
        self._entries: dict[int, _Entry] = {}
        self._variables: dict[str, int] = {}
        for index in filter(detector.signatures.__contains__, indexes):
            proof = _proof(value := table.objects.pop(index))
            del table.indexes[id(value)]
            table.copied.discard(id(value))
            table.unheld[id(value)] = index
            kinds = table.kinds.pop(id(value), None), table.owners.pop(index, None)
            self._entries[index] = _Entry(proof, detector.signatures.pop(index), *kinds)
        for name, value in list(table.variables.items()):
            if id(value) in table.unheld:
                self._variables[name], table.variables[name] = table.unheld[id(value)], object()
        table.hold_again = functools.partial(self.take_back, detector)

    def take_back(self, detector: ChangeDetector) -> None:
        """Put what the cell still has back into this table, which may be a copy of the first."""
        table = detector.table
        unheld, table.unheld = table.unheld, {}
        if not unheld:
            return

        def take(value: Any) -> None:
            entry = self._entries[index := unheld.pop(id(value))]
            table.put(index, value)
            table.copied.add(id(value))
            detector.signatures[index] = entry.signature
            if entry.kind:
                table.kinds[id(value)] = entry.kind
            if entry.owner:
                table.owners[index] = entry.owner

        for entry in self._entries.values():
            if type(entry.proof) is weakref.ref and (value := entry.proof()) is not None:
                take(value)
        copies = [value for value in table.objects.values() if id(value) in table.copied]
        holders = [table.namespace, *copies]
        for holder in holders:  # The list grows as objects are found.
            children = _children(holder)
            for child in () if unheld.keys().isdisjoint(map(id, children)) else children:
                if id(child) in unheld and _proves(self._entries[unheld[id(child)]].proof, child):
                    take(child)
                    holders.append(child)
        # A tuple that differs is a new one at the old address. This drops it from the table.
        unsure = (i for i, entry in self._entries.items() if isinstance(entry.proof, type))
        detector.changes(i for i in unsure if type(table.objects.get(i)) not in (list, dict))
        for name, index in self._variables.items():
            if index in detector.signatures and type(table.variables[name]) is object:
                table.variables[name] = table.objects[index]

    def clear(self) -> None:
        self._entries, self._variables = {}, {}

    def freed(self, detector: ChangeDetector) -> list[int]:
        """The storages that the cell has let go of. Ask after `take_back`."""
        return [i for i, e in self._entries.items() if e.owner and i not in detector.table.owners]


def _proof(value: Any) -> Any:
    # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
    if is_a(value, sys.modules["torch"].Tensor):
        return vars(value)
    # A new list or dict may pass for the old one, since its whole content is then sent.
    return weakref.ref(value) if type(value).__weakrefoffset__ else type(value)


def _proves(proof: Any, value: Any) -> bool:
    return type(value) is proof or attributes(value) is proof


def _children(value: Any) -> list[Any]:
    children = [*gc.get_referents(value), attributes(value)]
    torch = sys.modules["torch"]
    if is_a(value, torch.Tensor):
        from ipycudaguard.compat import pytorch

        with pytorch.no_torch_function():
            children += [*attributes(value).values()]
            children.append(value.grad if value.is_leaf or value.retains_grad else None)
    return children
