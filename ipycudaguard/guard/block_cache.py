"""The kernel's account of the host tensors and arrays that the warm worker keeps between cells."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ipycudaguard.guard.pool import Pool
from ipycudaguard.process.channel import Disconnected
from ipycudaguard.protocol.to_worker import CachedBlock, KeepBlocks, Outcome, Piece, Refill
from ipycudaguard.state.graph import memory
from ipycudaguard.state.graph.memory import CHUNK, HostMemory
from ipycudaguard.state.graph.table import ObjectTable

_SMALLEST = 1 << 20


@dataclass
class _Block:
    size: int
    form: object
    # The variable through which it was reached, and the id of that variable's value.
    variable: str
    value: int
    # An array has none, since NumPy refuses to resize one that has a weak reference.
    storage: weakref.ref[Any] | None


class BlockCache:
    """Blocks go by their ids. A wrong guess costs only time, since digests decide."""

    def __init__(self, pool: Pool, namespace: dict[str, Any]) -> None:
        self.pool, self.namespace = pool, namespace
        self._blocks: dict[int, _Block] = {}  # The one that was used longest ago comes first.
        self._worker: object = None
        # Those that ended with an earlier worker, and that no cell has run without since.
        self._missed: dict[int, _Block] = {}

    @property
    def size(self) -> int:
        return sum(block.size for block in self._current().values())

    def offer(self, table: ObjectTable, budget: int) -> dict[int, CachedBlock]:
        """Choose the blocks of this cell that the worker may keep, within the budget."""
        before, offered, mine, room = self._current(), {}, {}, budget
        self._missed = {}
        for index, kind in table.owners.items():
            value, held = table.objects[index], table.memory(index)
            fits = held.device == "cpu" and _SMALLEST <= held.size <= room
            if not (fits and (form := _form(value, kind.name))):
                continue
            room -= held.size
            known = before.pop(id(value), None)
            digest = memory.digest(held) if known and known.form == form else None
            offered[index], name = CachedBlock(id(value), digest), table.root(index)
            storage = weakref.ref(value) if kind.name == "torch.storage" else None
            mine[id(value)] = _Block(held.size, form, name, id(self.namespace.get(name)), storage)
        kept = {}
        for key, block in reversed(before.items()):
            # A variable that the cell uses, and that no longer leads to the block, has dropped it.
            if block.variable not in table.variables and block.size <= room:
                kept[key], room = block, room - block.size
        self._blocks = dict(reversed(kept.items())) | mine
        return offered

    def missed(self) -> dict[int, weakref.ref[Any]]:
        """The plain storages that a new worker should be given ahead of its first cell."""
        self._current()
        plain = (pair for pair in self._missed.items() if pair[1].form == ("torch.storage", False))
        return {key: block.storage for key, block in plain if block.storage}

    def refilled(self, key: int) -> None:
        self._current()[key] = self._missed.pop(key)

    def keys(self) -> list[int]:
        return list(self._current())

    def settle(self, offered: dict[int, CachedBlock], outcome: Outcome) -> None:
        """The worker keeps only what the cell has left as it was."""
        changed = (*outcome.payload.updates, *outcome.replaced) if outcome.payload else ()
        for index in offered.keys() & changed:
            self._blocks.pop(offered[index].key, None)

    def after_cell(self) -> None:
        """Have the worker free what the notebook has freed."""
        blocks = self._current()
        self._blocks = {key: block for key, block in blocks.items() if self._lives(block)}
        if len(self._blocks) < len(blocks) and (worker := self.pool.worker):
            with self.pool.lock, contextlib.suppress(Disconnected, OSError):
                worker.channel.notify(KeepBlocks(list(self._blocks)))

    def _lives(self, block: _Block) -> bool:
        if block.storage:
            return block.storage() is not None
        return id(self.namespace.get(block.variable)) == block.value

    def _current(self) -> dict[int, _Block]:
        worker = self.pool.worker and weakref.ref(self.pool.worker)
        if worker is not self._worker:
            self._missed |= self._blocks
            self._worker, self._blocks = worker, {}
        return self._blocks


def _form(value: Any, kind: str) -> object:
    """What must be the same, beside the bytes, for the worker's old copy to serve again."""
    if kind == "torch.storage":
        return kind, sys.modules["torch"].cuda.is_initialized() and value.is_pinned()
    is_plain = type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"
    if kind == "numpy.owner" and is_plain and not (value.dtype.fields or value.dtype.metadata):
        return value.dtype.str, value.shape, value.strides
    return None


def refill_requests(storages: dict[int, weakref.ref[Any]], fd: int) -> Iterator[Refill]:
    """What gives a new worker these storages. Each request's bytes are in the file until the next.

    A cell uses such a copy only if its digest is that of the kernel's bytes, so the user may change
    or free a tensor at any point in between.
    """
    pieces, used = list[Piece](), 0
    for key, reference in storages.items():
        start, size = 0, _size(reference)
        while start < size and _size(reference) == size:
            end = start + _write(reference(), start, CHUNK - used, fd, used)
            pieces.append(Piece(key, size, start, end))
            start, used = end, used + end - start
            if used == CHUNK:
                yield Refill(pieces)
                pieces, used = [], 0
    if pieces:
        yield Refill(pieces)


def _size(reference: weakref.ref[Any]) -> int:
    storage = reference()
    return 0 if storage is None else int(storage.nbytes())


def _write(storage: Any, start: int, most: int, fd: int, position: int) -> int:
    whole = HostMemory(storage, storage.data_ptr(), storage.nbytes()).view()
    return os.pwrite(fd, whole[start : start + most], position)
