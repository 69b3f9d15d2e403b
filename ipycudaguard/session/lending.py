"""`--lend`: the kernel's device storages are emptied while the worker runs, then refilled."""

from __future__ import annotations

import gc
import sys
from typing import Any

from ipycudaguard.session.originals import Originals
from ipycudaguard.state.kinds import is_a
from ipycudaguard.state.memory import Arena, Blob, HostMemory


class Loan:
    def __init__(self, originals: Originals, blobs: dict[int, Blob], snapshot: Arena) -> None:
        self.originals, self.snapshot = originals, snapshot
        objects = originals.table.objects
        self.blobs = {
            index: blob
            for index, blob in blobs.items()
            if originals.memory(index).device.startswith("cuda") and objects[index].resizable()
        }

    def lend(self) -> None:
        for index in self.blobs:
            self.originals.table.objects[index].resize_(0)
        if self.blobs:
            sys.modules["torch"].cuda.empty_cache()

    def refill(self) -> bool:
        """Returns whether everything is back. What did not fit stays owed."""
        for index, blob in list(self.blobs.items()):
            try:
                self.originals.table.objects[index].resize_(blob.size)
            except sys.modules["torch"].OutOfMemoryError:
                continue
            self.snapshot.get(blob, self.originals.memory(index))
            del self.blobs[index]
        return not self.blobs

    def rescue(self) -> str:
        """Another process has taken the room. Point the emptied tensors at copies on the host."""
        torch, objects = sys.modules["torch"], self.originals.table.objects
        copies = {}
        for index, blob in self.blobs.items():
            copies[id(objects[index])] = copy = torch.UntypedStorage(blob.size, device="cpu")
            self.snapshot.get(blob, HostMemory(copy, copy.data_ptr(), blob.size))
        tensors: list[Any] = [value for value in gc.get_objects() if is_a(value, torch.Tensor)]
        with torch._C.DisableTorchFunction():
            for tensor in filter(torch._C._has_storage, tensors):
                if (copy := copies.get(id(tensor.untyped_storage()))) is not None:
                    where = tensor.storage_offset(), tensor.shape, tensor.stride()
                    with torch.inference_mode(tensor.is_inference()):
                        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
                        tensor.data = empty.set_(copy, *where)
        names = sorted({f"`{self.originals.table.root(index)}`" for index in self.blobs})
        self.blobs.clear()
        return (
            f"Something else took the GPU memory that was lent, so tensors of {', '.join(names)} "
            "are now on the CPU, with their values intact. Move them back with `.to(...)`."
        )
