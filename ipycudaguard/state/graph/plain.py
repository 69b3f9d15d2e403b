"""The containers that have crossed in batches. Each has a number, the same in both processes.

One of them gets an entry in the object table only when something refers to it alone, or changes it.
"""

import marshal
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat, starmap, takewhile
from typing import Any

from ipycudaguard.state.graph import batches
from ipycudaguard.state.graph.batches import CLASSES, Batch

# A container's index in the object table is this plus its number.
FIRST_INDEX = 1 << 40
# A long sequence that holds numbered containers is encoded as a dict. "mask" has a byte for each
# value, which says whether that is the next of the "numbers" or the next of the encoded "others".
Column = dict[str, Any]
# A batch as it is sent: its class, what holds it, its lengths, its keys and its values. Each of the
# last two is a column, or a list of atoms that may be marshalled already.
BatchRecord = tuple[str, int | str, list[int], Any, Any]


@dataclass(eq=False, slots=True)
class Span:
    """The numbers of one batch, and the object or the variable through which it was reached."""

    start: int
    stop: int
    holder: int | str


def addresses(values: Sequence[Any]) -> Any:
    """An array of the values' ids. `id` itself is slow, since each call is audited."""
    import numpy as np  # A kernel that moves no plain data is spared the import.

    return np.frombuffer(np.fromiter(values, object, len(values)).tobytes(), np.intp)


class PlainData:
    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.spans: list[Span] = []
        # What the other process has of each batch of lists or dicts.
        self._marks: dict[Span, Batch] = {}
        # Sorted arrays of ids, each with its numbers. A dict would take half as much as the data.
        self._runs: list[tuple[Any, Any]] = []
        self._indexed = 0

    def copy(self) -> "PlainData":
        twin = PlainData()
        twin.objects, twin.spans, twin._marks = self.objects[:], self.spans[:], dict(self._marks)
        twin._runs, twin._indexed = self._runs[:], self._indexed
        return twin

    def add(self, members: Sequence[Any], holder: int | str, sent: Batch | None = None) -> Span:
        span = Span(len(self.objects), len(self.objects) + len(members), holder)
        self.objects += members
        self.spans.append(span)
        if sent and sent.cls is not tuple:
            self._marks[span] = sent
        return span

    def truncate(self, count: int = 0) -> None:
        """Keep only the first `count` containers."""
        del self.objects[count:]
        self.spans = [span for span in self.spans if span.start < count]
        self._marks = {span: batch for span, batch in self._marks.items() if span.start < count}
        self._runs, self._indexed = [], 0

    def credit(self, first: int, holder: int) -> None:
        """Name the batches from this number on after `holder`, if nothing else has reached them."""
        for span in takewhile(lambda span: span.start >= first, reversed(self.spans)):
            span.holder = span.holder or holder

    def span(self, number: int) -> Span:
        return self.spans[bisect(self.spans, number, key=lambda span: span.start) - 1]

    def number(self, address: int) -> int | None:
        """The number of the container that has this id."""
        for ids, numbers in self._index():
            at = ids.searchsorted(address)
            if at < len(ids) and ids[at] == address:
                return int(numbers[at])
        return None

    def numbers(self, wanted: Any) -> Any:
        """For an array of ids, an array with the number of each, or -1."""
        import numpy as np

        found = np.full(len(wanted), -1, np.int32)
        for ids, numbers in self._index():
            at = ids.searchsorted(wanted).clip(max=len(ids) - 1)
            np.copyto(found, numbers[at], where=ids[at] == wanted)
        return found

    def _index(self) -> list[tuple[Any, Any]]:
        if self._indexed < len(self.objects):
            import numpy as np

            ids = addresses(self.objects[self._indexed :])
            numbers = np.arange(self._indexed, len(self.objects), dtype=np.int32)
            # Runs of like size are merged, which keeps them few, and the work of adding linear.
            while self._runs and len(self._runs[-1][0]) <= 2 * len(ids):
                earlier = self._runs.pop()
                ids, numbers = np.append(earlier[0], ids), np.append(earlier[1], numbers)
            order = ids.argsort(kind="stable")
            self._runs.append((ids[order], numbers[order]))
            self._indexed = len(self.objects)
        return self._runs

    def build(self, records: list[BatchRecord], decode: Callable[[Column], list[Any]]) -> None:
        """Make the containers of a payload. The records are in the order that tuples need."""
        spans = []
        for name, holder, lengths, _, _ in records:
            spans.append(self.add(list(starmap(CLASSES[name], repeat((), len(lengths)))), holder))
        # A tuple cannot be filled later, so all tuples come before the content of the others.
        pairs = zip(spans, records, strict=True)
        for span, record in sorted(pairs, key=lambda pair: pair[1][0] != "tuple"):
            name, _, lengths, *parts = record
            parts = [marshal.loads(part) if type(part) is bytes else part for part in parts]
            keys, values = (part if type(part) is list else decode(part) for part in parts)
            batch = Batch(CLASSES[name], lengths, keys, values)
            if batch.cls is tuple:
                self.objects[span.start : span.stop] = map(tuple, batch.slices())
            else:
                batch.fill(self.objects[span.start : span.stop])
                self._marks[span] = batch

    def expand(self, column: Column, others: list[Any]) -> list[Any]:
        """The values of a column, given its decoded `others`."""
        members = map(self.objects.__getitem__, memoryview(column["numbers"]).cast("i"))
        if not others:
            return list(members)
        sources = members, iter(others)
        return list(map(next, map(sources.__getitem__, column["mask"])))

    def mark(self, first: int) -> None:
        """Take the present content of the batches from this number on for the other side's."""
        for span in takewhile(lambda span: span.start >= first, reversed(self.spans)):
            if span in self._marks:
                members = self.objects[span.start : span.stop]
                self._marks[span] = batches.read(type(members[0]), members)

    def changed(self, spans: Sequence[Span]) -> list[int]:
        """The numbers of the containers in these batches that differ from their marks."""
        return [
            span.start + at
            for span in filter(self._marks.__contains__, spans)
            for at in self._marks[span].changed(self.objects[span.start : span.stop])
        ]
