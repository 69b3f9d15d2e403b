"""The changed bytes of a finished cell, on their way to the kernel."""

from __future__ import annotations

from ipycudaguard.state.decode import Parcel
from ipycudaguard.state.memory import CHUNK, Arena, HostMemory, digest
from ipycudaguard.state.replica import Replica

_BLOCK = 1 << 20


class Backlog:
    """Holds large host blocks back. If nothing else holds them, each is freed as it is written."""

    def __init__(self, parcel: Parcel, arena: Arena) -> None:
        self.parcel, self.arena = parcel, arena
        self._blocks: list[tuple[int, HostMemory, int]] = []

    @property
    def is_large(self) -> bool:
        return sum(block.size for _, block, _ in self._blocks) > 4 * CHUNK

    def add(self, copies: Replica, index: int) -> bool:
        """Returns whether the object's bytes differ from the kernel's."""
        block = copies.memory(index)
        if not (isinstance(block, HostMemory) and block.owned and block.size >= _BLOCK):
            return copies.stow_bytes(index, self.parcel, self.arena)
        if (final := digest(block)) == copies.digests.get(index):
            return False
        self._blocks.append((index, block, final))
        return True

    def write(self) -> None:
        while self._blocks:
            index, block, final = self._blocks.pop()
            blob = self.arena.put(block)
            if not blob or blob.digest != final:
                raise RuntimeError("a tensor or an array was written to after the cell had ended")
            self.parcel.blobs[index] = blob
