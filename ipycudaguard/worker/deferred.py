"""The changed bytes of a finished cell, on their way to the kernel."""

from ipycudaguard.state.graph.memory import CHUNK, BlobFile, HostMemory, digest
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.state.graph.transfer import add_bytes

_BLOCK = 1 << 20


class DeferredBytes:
    """Holds large host blocks back. If nothing else holds them, each is freed as it is written."""

    def __init__(self, payload: Payload, blob_file: BlobFile) -> None:
        self.payload, self.blob_file = payload, blob_file
        self._blocks: list[tuple[int, HostMemory, int]] = []

    @property
    def is_large(self) -> bool:
        return sum(block.size for _, block, _ in self._blocks) > 4 * CHUNK

    def add(self, table: ObjectTable, index: int) -> bool:
        """Returns whether the object's bytes differ from the kernel's."""
        block = table.memory(index)
        if not (isinstance(block, HostMemory) and block.owned and block.size >= _BLOCK):
            return add_bytes(table, index, self.payload, self.blob_file)
        if (final := digest(block)) == table.digests.get(index):
            return False
        self._blocks.append((index, block, final))
        return True

    def write(self) -> None:
        while self._blocks:
            index, block, final = self._blocks.pop()
            blob = self.blob_file.put(block)
            if not blob or blob.digest != final:
                raise RuntimeError("a tensor or an array was written to after the cell had ended")
            self.payload.blobs[index] = blob
