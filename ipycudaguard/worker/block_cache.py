"""The host tensors and arrays that the worker keeps between cells, so that they move only once."""

import os
from collections.abc import Collection
from typing import Any

import torch
import xxhash

from ipycudaguard.compat import references
from ipycudaguard.protocol.to_worker import Job, Outcome, Refill
from ipycudaguard.state.graph import memory
from ipycudaguard.state.graph.kinds import Kind
from ipycudaguard.state.graph.memory import HostMemory
from ipycudaguard.state.graph.table import ObjectTable


class KeptBlocks:
    def __init__(self, outbound: int) -> None:
        self._outbound = outbound
        # By the kernel's keys, each block with the digest of its bytes.
        self._blocks: dict[int, tuple[int, Any]] = {}
        self._candidates: dict[int, Any] = {}
        self._kinds: dict[int, Kind] = {}
        self._refilling: tuple[HostMemory, xxhash.xxh3_128] | None = None

    def keep_only(self, keys: Collection[int]) -> None:
        self._blocks = {key: self._blocks[key] for key in self._blocks.keys() & keys}

    def refill(self, request: Refill) -> None:
        """Build storages from the pieces that the kernel sends while no cell runs."""
        position = 0
        for key, size, start, end in request.pieces:
            if not start:
                storage = torch.UntypedStorage(size, device="cpu")
                self._refilling = HostMemory(storage, storage.data_ptr(), size), xxhash.xxh3_128()
                self._refilling[0].load(lambda *_: None)  # This asks for huge pages.
            assert self._refilling
            block, hasher = self._refilling
            position += os.preadv(self._outbound, [view := block.view()[start:end]], position)
            hasher.update(view)
            if end == size:
                self._blocks[key], self._refilling = (hasher.intdigest(), block.owner), None

    def supply(self, job: Job, table: ObjectTable) -> None:
        """Give the table each block whose bytes are the kernel's, so that it is not fetched."""
        self._refilling = None
        self.keep_only(job.cache_keys)
        for index, (key, wanted) in job.cached.items():
            digest, block = self._blocks.pop(key, (None, None))
            if digest is not None and digest == wanted:
                table.ready[index], table.digests[index] = block, digest
                del job.payload.blobs[index]

    def propose(self, job: Job, table: ObjectTable, outcome: Outcome) -> None:
        """Hold what the cell has not changed, until its other objects are gone."""
        assert outcome.payload
        changed = {*outcome.payload.updates, *outcome.replaced}
        for index in (job.cached.keys() & table.owners.keys()) - changed:
            key = job.cached[index].key
            self._candidates[key], self._kinds[key] = table.objects[index], table.owners[index]

    def accept(self) -> None:
        """Keep those that nothing else can write to any more, and that are like a new copy."""
        for key, kind in self._kinds.items():
            if references.in_python(self._candidates, key):
                continue
            block = self._candidates[key]
            in_use = isinstance(block, torch.UntypedStorage) and (
                references.is_held_natively(block) or block.is_shared()
            )
            held = kind.memory and kind.memory(block)
            if not in_use and isinstance(held, HostMemory) and held.owned:
                self._blocks[key] = memory.digest(held), block
        self._candidates, self._kinds = {}, {}
