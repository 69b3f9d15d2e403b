"""Builds host storages from the pieces that the kernel sends while no cell runs."""

import os
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from ipycudaguard.protocol.refill import Refill
from ipycudaguard.state.graph.memory import HostMemory


class Refiller:
    def __init__(self, fd: int, keep: Callable[[int, int, Any], None]) -> None:
        """`keep` takes each whole storage, after its key and the digest of its bytes."""
        self._fd, self._keep = fd, keep
        self._partial: tuple[torch.UntypedStorage, HostMemory, Any] | None = None

    def take(self, request: Refill) -> None:
        position = 0
        for key, size, start, end in request.pieces:
            if not start:
                storage = torch.UntypedStorage(size, device="cpu")
                memory = HostMemory(storage, storage.data_ptr(), size)
                memory.load(lambda *_: None)  # This asks for huge pages.
                self._partial = storage, memory, xxhash.xxh3_128()
            assert self._partial
            storage, memory, hasher = self._partial
            position += os.preadv(self._fd, [view := memory.view()[start:end]], position)
            hasher.update(view)
            if end == size:
                self._keep(key, hasher.intdigest(), storage)
                self.abandon()

    def abandon(self) -> None:
        self._partial = None
