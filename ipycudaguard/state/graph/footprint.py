"""Estimates the host memory that moving Python objects takes, apart from tensors and arrays."""

import sys
from collections import Counter
from typing import Any

from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.table import ObjectTable

# Both processes together, as measured on CPython 3.11: an object with a record of its
# own, a container in a batch, and a place in a container.
PER_RECORD, PER_BATCHED, _PER_PLACE = 2000, 250, 32
# An atom is in the message, in the bytes that are unpacked, and in the worker's copy.
_COPIES = 3
_SAMPLE = 64


def by_variable(table: ObjectTable, payload: Payload) -> Counter[str]:
    sizes: Counter[int | str] = Counter()
    for label, value in zip(payload.labels, payload.values, strict=True):
        sizes[label] += _size(value)
    for index, (_, args, content) in payload.records.items():
        sizes[index] += PER_RECORD + _size(args) + _size(content)
    for _, holder, lengths, keys, values in payload.batches:
        sizes[holder] += PER_BATCHED * len(lengths) + _size(keys) + _size(values)
        sizes[holder] += _PER_PLACE * sum(lengths) if type(values) is bytes else 0
    # Parents come first, so each object finds its variable in one step.
    roots: dict[int | str, str] = {}
    totals: Counter[str] = Counter()
    for key, size in sizes.items():
        parent = key if isinstance(key, str) else table.parents.get(key, "")
        known = parent if isinstance(parent, str) else roots.get(parent)
        roots[key] = table.root(int(key)) if known is None else known
        totals[roots[key]] += size
    return totals


def _size(encoded: Any) -> int:
    if type(encoded) is dict:
        return _PER_PLACE * len(encoded["mask"]) + _size(encoded["others"])
    if type(encoded) is not list:
        return _COPIES * sys.getsizeof(encoded) if type(encoded) in (str, bytes) else 0
    sample = encoded[:: len(encoded) // _SAMPLE + 1]
    # An atom that many places share is moved only once.
    sizes = {id(value): _size(value) for value in sample}
    shares = 2 * len(sizes) <= len(sample)
    scale = 1 if shares else len(encoded) / max(len(sample), 1)
    return _PER_PLACE * len(encoded) + int(scale * sum(sizes.values()))
