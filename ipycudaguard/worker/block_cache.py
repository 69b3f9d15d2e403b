"""The host tensors and arrays that the worker keeps between cells, so that they move only once."""

from collections.abc import Collection
from typing import Any

import torch

from ipycudaguard.compat import references
from ipycudaguard.protocol.to_worker import Job, Outcome
from ipycudaguard.state.graph import memory
from ipycudaguard.state.graph.memory import HostMemory
from ipycudaguard.state.graph.table import ObjectTable


class BlockCache:
    def __init__(self) -> None:
        # By the kernel's keys, each block with the digest of its bytes.
        self._blocks: dict[int, tuple[int, Any]] = {}
        self._candidates: dict[int, Any] = {}
        self._kinds: dict[int, Any] = {}

    def keep_only(self, keys: Collection[int]) -> None:
        self._blocks = {key: self._blocks[key] for key in self._blocks.keys() & keys}

    def add(self, key: int, digest: int, block: Any) -> None:
        self._blocks[key] = digest, block

    def supply(self, job: Job, table: ObjectTable) -> None:
        """Give the table each block whose bytes are the kernel's, so that it is not fetched."""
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
            if not in_use and isinstance(held := kind.memory(block), HostMemory) and held.owned:
                self._blocks[key] = memory.digest(held), block
        self._candidates, self._kinds = {}, {}
