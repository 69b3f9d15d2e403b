"""Says which variables hold a number that has a meaning in only one process."""

import os
from collections.abc import Mapping
from typing import Any

from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.table import ObjectTable

_LOWEST_ADDRESS = 1 << 22
_MOST_ITEMS = 20


def notes(table: ObjectTable, variables: Mapping[str, Any]) -> list[str]:
    """Call it once `table` has the objects that leave this process with the variables."""
    said: list[str] = []
    for name, value in variables.items():
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            value = list(value.values())
        items = value[:_MOST_ITEMS] if type(value) in (list, tuple) else [value]
        meanings = (_meaning(table, name, item) for item in items if type(item) is int)
        if what := next(filter(None, meanings), None):
            said.append(note("own-number", name=name, what=what))
    return said


def _meaning(table: ObjectTable, name: str, number: int) -> str | None:
    # A process id is small enough to equal a count by chance.
    if "pid" in name.lower() and number == os.getpid():
        return "`os.getpid()`"
    if number < _LOWEST_ADDRESS or number % 8:
        return None
    if number in table.indexes or number in map(id, table.namespace.values()):
        return "the `id()` of an object"
    blocks = map(table.memory, table.owners)
    is_inside = any(0 <= number - block.address < block.size for block in blocks)
    return "the address of a tensor or an array" if is_inside else None
