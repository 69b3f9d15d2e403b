"""Walks an object graph, without recursion, into flat records."""

import functools
import marshal
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ipycudaguard.introspection import ATOMS
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph import batching, memory
from ipycudaguard.state.graph.kinds import Description, Kind, Later, Record, Unmovable
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.reducers import describe
from ipycudaguard.state.graph.table import ObjectTable

Observer = Callable[[Any, Description], None]


class Encoder:
    """One pass over the objects that the other process does not know yet."""

    def __init__(self, table: ObjectTable) -> None:
        self.table, self.resolver = table, table.resolver
        self.records: dict[int, Record] = {}
        self.owners: dict[int, Kind] = {}
        self.settled = False
        self._queue: deque[tuple[int, Any]] = deque()
        self._parent: int | str = ""
        self._asking: list[object] = []
        self._known = self.table.indexes.get
        self._batcher = batching.Batcher(table) if table.sends_batches else None
        self.batches = self._batcher.records if self._batcher else []

    @functools.cached_property
    def payload(self) -> Payload:
        """It shares the records and the batches, and so grows with them."""
        return Payload(records=self.records, batches=self.batches, constants=self.table.constants())

    def root(self, label: str, value: object) -> Any:
        parent, self._parent = self._parent, label
        (encoded,) = self.encode((value,))
        if type(encoded) is tuple and label and not self.table.parents.get(encoded[0]):
            self.table.parents[encoded[0]] = label
        self._parent = parent
        return encoded

    def update(self, index: int) -> None:
        """Describe anew an object that both sides already have."""
        self._queue.append((index, self.table.objects[index]))

    def encode(self, values: Sequence[Any]) -> list[Any]:
        encoded: list[Any] = []
        for value in values:
            cls = type(value)
            if cls is Inline:
                value = self._encode_group(value)
            elif type(cls) is not type or cls not in ATOMS:
                index = self._known(id(value))
                if index is None and (self.table.plain.objects or self.table.released):
                    index = self.table.find(value)
                value = (self._meet(value) if index is None else index,)
            encoded.append(value)
        return encoded

    def _encode_group(self, values: Inline) -> Any:
        if ATOMS.issuperset(map(type, values)):
            return list(values)
        if len(values) < batching.FEWEST:
            return self.encode(values)
        if self._batcher:
            self._batcher.add(values, self._parent, self.encode)
        return batching.column(self.table, values, self.encode) or self.encode(values)

    def drain(self, observe: Observer | None = None) -> None:
        """`observe` sees each description, so that code can draw in the variables that it names."""
        waiting: list[tuple[int, int, Any]] = []
        while self._queue or waiting:
            if not self._queue:
                self.settled = True
                for _, index, value in sorted(waiting, key=lambda entry: entry[:2]):
                    self._record(index, value, observe)
                waiting, self.settled = [], False
                continue
            index, value = self._queue.popleft()
            try:
                self._record(index, value, observe)
            except Later as later:
                waiting.append((later.rank, index, value))
        if self._batcher:
            self._batcher.forget()

    def describe(self, value: object) -> Description:
        try:
            return describe(value, self)
        except Unmovable as unmovable:
            return self.table.stand_in(value, unmovable)

    @property
    def is_asking(self) -> bool:
        return bool(self._asking)

    def can_move(self, value: object) -> bool:
        """Whether the object itself can be described, whatever it holds."""
        if type(value) in ATOMS or len(self._asking) > 2:  # a chain of parents ends here
            return True
        self._asking.append(value)
        try:
            describe(value, self)
        except Unmovable:
            return False
        except Later:
            pass
        finally:
            self._asking.pop()
        return True

    def _meet(self, value: object) -> int:
        index = self.table.next
        self.table.put(index, value)
        self.table.parents[index] = self._parent
        self._queue.append((index, value))
        return index

    def _record(self, index: int, value: object, observe: Observer | None) -> None:
        description = self.table.divert(value, self.can_move) or self.describe(value)
        kind, args, content = description
        self.table.record_kind(index, kind)
        self._parent = index
        made_from = self.encode(args)
        filling = None if content is None else self.encode(content)
        self.records[index] = kind.name, made_from, filling
        if kind.memory:
            self.owners[index] = kind
        self.table.record_address(index, kind)
        if observe:
            observe(value, description)


class Digester(Encoder):
    """Digests values without adding to the table.

    Objects outside the table count by value, since pickle hooks make new ones at every call.
    """

    def __init__(self, table: ObjectTable) -> None:
        super().__init__(table)
        self.settled, self._batcher = True, None
        self.outside: dict[int, tuple[int, Any]] = {}

    def digest(self, values: Sequence[Any], shallow: bool = False) -> int:
        """`shallow` finds out if there are objects outside the table, but does not read them."""
        self.outside = {}
        hasher = xxhash.xxh3_128(canonical(self.encode(values)))
        while self._queue and not shallow:
            _, value = self._queue.popleft()
            kind, args, content = self.describe(value)
            hasher.update(canonical([kind.name, self.encode(args), self.encode(content or ())]))
            if kind.memory:
                hasher.update(canonical(memory.digest(kind.memory(value))))
        self._queue.clear()
        return hasher.intdigest()

    def _meet(self, value: object) -> int:
        if id(value) not in self.outside:
            self.outside[id(value)] = entry = (~len(self.outside), value)
            self._queue.append(entry)
        return self.outside[id(value)][0]


def canonical(encoded: Any) -> bytes:
    """Bytes that are equal just when the encoded values are."""
    try:
        # Version 2 writes equal values alike, whatever their identity, and tells 1 from True.
        return marshal.dumps(encoded, 2)
    except ValueError:  # it holds a string of 2 GiB, which marshal has no length field for
        return marshal.dumps(_abridged(encoded), 2)


def _abridged(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_abridged, value))
    if type(value) is dict:
        return {_abridged(key): _abridged(item) for key, item in value.items()}
    if type(value) in (str, bytes) and len(value) > 1 << 20:
        data = value.encode(errors="surrogatepass") if type(value) is str else value
        return type(value).__name__, xxhash.xxh3_128_digest(data)
    return value
