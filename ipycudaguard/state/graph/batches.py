"""Lists, dicts and tuples in batches: thousands of them as three flat lists, and back again.

Every loop over the members of a batch runs in C. That is what makes a batch cheap.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, cycle, islice, repeat
from operator import is_
from typing import Any, NamedTuple

CLASSES: dict[str, type] = {"dict": dict, "list": list, "tuple": tuple}


class Batch(NamedTuple):
    """The content of some containers of one class, one container after another."""

    cls: type
    lengths: list[int]
    # If all the dicts have the same keys, this lists them only once.
    keys: list[Any]
    values: list[Any]

    def rows(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each container's keys and values."""
        keys, values = cycle(self.keys), iter(self.values)
        return ((list(islice(keys, n)), list(islice(values, n))) for n in self.lengths)

    def slices(self) -> Iterator[list[Any]]:
        spans = map(slice, accumulate(self.lengths, initial=0), accumulate(self.lengths))
        return map(self.values.__getitem__, spans)

    def fill(self, members: Sequence[Any]) -> None:
        """Put the content into empty lists or dicts."""
        if self.cls is list:
            deque(map(list.extend, members, self.slices()), maxlen=0)
            return
        keys: Iterator[Any] = repeat(self.keys)
        if len(self.keys) == len(self.values):
            keys = map(islice, repeat(iter(self.keys)), self.lengths)
        deque(map(dict.update, members, map(zip, keys, repeat(iter(self.values)))), maxlen=0)

    def changed(self, members: Sequence[Any]) -> list[int]:
        """The positions of the containers that no longer hold these very objects."""
        now = read(self.cls, members)
        if now.lengths == self.lengths and all(map(_same, now[2:], self[2:])):
            return []
        rows = enumerate(zip(now.rows(), self.rows(), strict=True))
        # Equal keys that are listed once may be different objects, so strings count by value.
        return [at for at, (a, b) in rows if not (_same(a[1], b[1]) and _same_keys(a[0], b[0]))]


def read(cls: type, members: Sequence[Any]) -> Batch:
    keys = chain.from_iterable(members if cls is dict else ())
    values = chain.from_iterable(map(dict.values, members) if cls is dict else members)
    # No thread can run within this one call, so the three lists agree with each other.
    batch = Batch(cls, *map(list, (map(len, members), keys, values)))  # type: ignore[arg-type]
    first = batch.keys[: batch.lengths[0]]
    alike = first and batch.lengths.count(len(first)) == len(members)
    if alike and {str}.issuperset(map(type, batch.keys)) and batch.keys == first * len(members):
        return batch._replace(keys=first)
    return batch


def _same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _same_keys(one: list[Any], other: list[Any]) -> bool:
    return _same(one, other) or ({str}.issuperset(map(type, one + other)) and one == other)
