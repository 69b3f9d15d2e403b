"""Finds the objects that lead to the GPU's memory, and that nothing outside the cell's reach holds.

If the cell lets go of such an object, a commit frees the kernel's original too. Its last state
then matters to nobody, so the worker need not hold its copy. An object with any other holder would
outlive a plain cell as well. Every doubt counts as another holder.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ipycudaguard.state.graph.kinds import Record
from ipycudaguard.state.graph.payload import references
from ipycudaguard.state.graph.table import ObjectTable

_SMALLEST = 4096
# Each reference in a record of these kinds is one reference that the object itself holds.
_LITERAL = ("list", "dict", "ordered", "tuple", "instance")
_TENSOR, _STORAGE = "torch.tensor", "torch.storage"


def find(table: ObjectTable, records: dict[int, Record]) -> list[int]:
    memories = ((index, table.memory(index)) for index in table.owners)
    pending = [i for i, m in memories if m.device.startswith("cuda") and m.size >= _SMALLEST]
    if not pending:
        return []
    from ipycudaguard.compat import pytorch  # which imports torch

    holders = defaultdict[int, list[int]](list)
    python, native = Counter[int](), Counter[int]()
    for index, record in records.items():
        for child, counter in _held_by(record, python, native):
            holders[child].append(index)
            counter[child] += 1
    for name in table.variables:
        if (index := table.indexes.get(id(table.variables[name]), -1)) in records:
            python[index] += 1 + (table.namespace.get(name) is table.variables[name])
    candidates: set[int] = set()
    while pending:
        if (index := pending.pop()) in records and index not in candidates:
            candidates.add(index)
            pending += holders[index]
    with pytorch.no_torch_function():
        return [
            index
            for index in sorted(candidates)
            if _is_exclusive(table, index, records[index][0], python[index], native[index])
        ]


def _held_by(
    record: Record, python: Counter[int], native: Counter[int]
) -> Iterator[tuple[int, Counter[int]]]:
    kind, args, content = record
    if kind in _LITERAL:
        yield from ((child, python) for child in references([args, content]))
    elif kind == _TENSOR and content and content[1][0] == "strided":
        _, geometry, _, _, _, grad, *_, attributes = content
        yield from ((child, native) for child in references([geometry[1], grad]))
        yield from ((child, python) for child in references([attributes]))


def _is_exclusive(table: ObjectTable, index: int, kind: str, python: int, native: int) -> bool:
    from ipycudaguard.compat import references as counts

    objects = table.objects
    if kind in (_TENSOR, _STORAGE):
        if counts.in_native_code(objects[index], native) != native:
            return False
        if counts.is_held_natively(objects[index]):
            python += counts.added_by_native_holders(kind == _TENSOR)
    elif kind not in _LITERAL:
        return False
    return counts.in_python(objects, index) == python and not _has_finalizer(objects[index])


def _has_finalizer(value: Any) -> bool:
    """It would run once for the copy, and again for the original."""
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(value) if type(ref) is weakref.ref)
    own = any("__del__" in vars(base) for base in type(value).__mro__)
    return own or weakref.finalize in map(type, callbacks)
