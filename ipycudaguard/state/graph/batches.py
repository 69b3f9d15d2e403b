"""Lists, dicts and tuples in batches: thousands of them as three flat lists, and back again.

Every loop over the members of a batch runs in C. That is what makes a batch cheap.
"""

import gc
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, cycle, islice, repeat
from operator import eq, is_, setitem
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
            _run(map(list.extend, members, self.slices()))
        elif len(self.keys) < len(self.values):
            for at, key in enumerate(self.keys):
                _run(map(setitem, members, repeat(key), self.values[at :: len(self.keys)]))
        else:
            owners = chain.from_iterable(map(repeat, members, self.lengths))
            _run(map(setitem, owners, self.keys, self.values))

    def changed(self, members: Sequence[Any]) -> list[int]:
        """The positions of the containers that no longer hold these very objects."""
        lengths, keys, values = _content(self.cls, members)
        alike = chain(map(eq, lengths, self.lengths), map(is_, keys, cycle(self.keys)))
        # The collector lists the values of dicts whose keys are strings, and far faster than views.
        listed = self.cls is dict and same(gc.get_referents(*members), self.values)
        if all(alike) and (listed or all(map(is_, values, self.values))):
            return []
        now = read(self.cls, members)
        rows = enumerate(zip(now.rows(), self.rows(), strict=True))
        # Equal keys that are listed once may be different objects, so strings count by value.
        return [at for at, (a, b) in rows if not (same(a[1], b[1]) and _same_keys(a[0], b[0]))]


def _run(calls: Iterator[Any]) -> None:
    deque(calls, maxlen=0)


def _content(cls: type, members: Sequence[Any]) -> tuple[Iterator[Any], ...]:
    keys = chain.from_iterable(members if cls is dict else ())
    values = chain.from_iterable(map(dict.values, members) if cls is dict else members)
    return map(len, members), keys, values


def read(cls: type, members: Sequence[Any]) -> Batch:
    # No thread can run within this one call, so the three lists agree with each other.
    batch = Batch(cls, *map(list, _content(cls, members)))
    first = batch.keys[: batch.lengths[0]]
    alike = first and batch.lengths.count(len(first)) == len(members)
    if alike and {str}.issuperset(map(type, batch.keys)) and batch.keys == first * len(members):
        return batch._replace(keys=first)
    return batch


def same(one: list[Any], other: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(one) == len(other) and all(map(is_, one, other))


def _same_keys(one: list[Any], other: list[Any]) -> bool:
    return same(one, other) or ({str}.issuperset(map(type, one + other)) and one == other)
