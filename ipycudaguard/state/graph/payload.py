"""What is sent between processes: records of objects, and where their bytes lie."""

import contextlib
import gc
import marshal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from ipycudaguard.state.graph.batches import BatchRecord
from ipycudaguard.state.graph.kinds import Record
from ipycudaguard.state.graph.memory import Blob
from ipycudaguard.state.modules.watcher import peek

_GROUPS = frozenset({list, tuple, dict})


@dataclass
class Payload:
    """Encoded values, the objects that they need, and new states for objects already sent."""

    values: list[Any] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    records: dict[int, Record] = field(default_factory=dict)
    updates: list[int] = field(default_factory=list)
    blobs: dict[int, Blob] = field(default_factory=dict)
    batches: list[BatchRecord] = field(default_factory=list)
    # The table's `constants`. Once the payload has arrived, the copies of those that it uses.
    constants: dict[str, Any] = field(default_factory=dict)

    def add(self, label: str, encoded: Any) -> int:
        """Returns the value's position."""
        self.labels.append(label)
        self.values.append(encoded)
        return len(self.values) - 1

    def restore_constants(self) -> None:
        """Put this process's own constants in the place of their copies, so that `is` holds."""
        copies, originals = list(self.constants.items()), {}
        for path, copy in copies:
            own = peek(tuple(path.split(":")))
            if own is not copy and type(own) is type(copy) and repr(own) == repr(copy):
                originals[id(copy)] = self.constants[path] = own
        kinds = set(map(type, originals.values()))
        level: list[Any] = [self.values, *self.records.values(), self.batches] if kinds else []
        while level:
            for group in level:
                if type(group) is list and not kinds.isdisjoint(map(type, group)):
                    group[:] = map(originals.get, map(id, group), group)
            inside = gc.get_referents(*level)
            level = list(compress(inside, map(_GROUPS.__contains__, map(type, inside))))

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle would memoize every record, in a table that outgrows the processor's caches."""
        rest = (self.labels, self.updates, self.blobs)
        constants = "\n".join(self.constants), list(self.constants.values())
        try:
            data = marshal.dumps((*constants, self.values, self.records, self.batches))
            return _unmarshal, (data, *rest)
        except ValueError:  # a string of 2 GiB
            return Payload, (self.values, self.labels, self.records, *rest[1:], self.batches)


def _unmarshal(
    data: bytes, labels: list[str], updates: list[int], blobs: dict[int, Blob]
) -> Payload:
    paths, copies, values, records, batches = marshal.loads(data)
    # marshal writes each object once, so a copy that is in use has more than our two references.
    is_used = [count > 2 for count in map(sys.getrefcount, copies)]
    constants = dict(compress(zip(paths.split("\n"), copies, strict=False), is_used))
    return Payload(values, labels, records, updates, blobs, batches, constants)


def references(encoded: list[Any] | None) -> Iterator[int]:
    for value in encoded or ():
        if type(value) is tuple:
            yield value[0]
        elif type(value) is list:
            yield from references(value)
        elif type(value) is dict:
            yield from references(value["others"])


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
