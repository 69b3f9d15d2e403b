"""Raw bytes of tensors and arrays, and the file through which they cross between processes."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import xxhash

CHUNK = 32 << 20

Reader = Callable[[memoryview, int], None]


class Memory(Protocol):
    """The bytes that one storage or array owns."""

    device: str
    address: int
    size: int

    def chunks(self) -> Iterator[memoryview]: ...

    def load(self, read: Reader) -> None:
        """Overwrite the bytes. `read(buffer, start)` fills a buffer with the new ones."""


class HostMemory:
    """Bytes that the CPU can address. `owner` keeps them alive."""

    device = "cpu"

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner, self.address, self.size = owner, address, size

    def view(self) -> memoryview:
        # By address, since Tensor.numpy() would leave the storage unresizable for good.
        whole = ctypes.c_char * (1 << 62)
        return memoryview(whole.from_address(self.address)).cast("B")[: self.size]

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.size, CHUNK):
            yield self.view()[start : start + CHUNK]

    def load(self, read: Reader) -> None:
        for number, chunk in enumerate(self.chunks()):
            read(chunk, number * CHUNK)


def digest(memory: Memory) -> int:
    hasher = xxhash.xxh3_128()
    for chunk in memory.chunks():
        hasher.update(chunk)
    return hasher.intdigest()


class Blob(NamedTuple):
    offset: int
    size: int
    digest: int


class Arena:
    """Owns a file of blobs. It is written, not mapped, so that a full disk is an OSError."""

    def __init__(self, fd: int, end: int = 0) -> None:
        self.fd, self.end = fd, end
        weakref.finalize(self, os.close, fd)
        self.on_progress: Callable[[int], None] = lambda size: None
        # Whether to give pages back as they are read, so that the bytes never exist thrice.
        self.consume = False

    def put(self, memory: Memory, unless: int | None = None) -> Blob | None:
        """Store the bytes, unless they have the given digest."""
        if unless is not None and memory.device == "cpu" and digest(memory) == unless:
            return None
        hasher, position = xxhash.xxh3_128(), self.end
        for chunk in memory.chunks():
            hasher.update(chunk)
            self.on_progress(len(chunk))
            while len(chunk):
                written = os.pwrite(self.fd, chunk, position)
                chunk, position = chunk[written:], position + written
        if hasher.intdigest() == unless:
            return None
        blob, self.end = Blob(self.end, memory.size, hasher.intdigest()), position
        return blob

    def get(self, blob: Blob, memory: Memory) -> None:
        def read(buffer: memoryview, start: int) -> None:
            position = first = blob.offset + start
            while len(buffer):
                if not (count := os.preadv(self.fd, [buffer], position)):
                    raise OSError("the snapshot is shorter than its index says")
                buffer, position = buffer[count:], position + count
            self.on_progress(position - first)
            if self.consume:
                self._release(first, position)

        if blob.size != memory.size:
            raise ValueError(f"{blob.size} bytes do not fit a block of {memory.size}")
        memory.load(read)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        self.end = 0

    def _release(self, start: int, end: int) -> None:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if end - start >= 1 << 20 and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self.fd, end - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
