"""`--lend`: the kernel's device storages are emptied while the worker runs, then refilled."""

from __future__ import annotations

import gc
import sys
from typing import Any

from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.session.options import GuardRefused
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
        self._owed: dict[int, Blob] = {}
        self._problem = ""

    def lend(self) -> None:
        try:
            for index, blob in self.blobs.items():
                self._owed[index] = blob
                self.originals.table.objects[index].resize_(0)
            if self.blobs:
                sys.modules["torch"].cuda.empty_cache()
        except BaseException as error:
            raise GuardRefused(
                f"The cell did not run: its tensors could not be lent ({summary(error)})."
            ) from None

    def refill(self) -> bool:
        """Returns whether everything is back. Whatever goes wrong, the rest stays owed."""
        for index, blob in list(self._owed.items()):
            storage = self.originals.table.objects[index]
            try:
                if storage.nbytes() != blob.size:
                    storage.resize_(blob.size)
                self.snapshot.get(blob, self.originals.memory(index))
            except BaseException as error:
                self._problem = summary(error)
            else:
                del self._owed[index]
        return not self._owed

    def rescue(self) -> str:
        """The GPU will not take them back. Point the emptied tensors at copies on the host."""
        torch, objects = sys.modules["torch"], self.originals.table.objects
        copies = {}
        # From the end, giving up the snapshot as it is read: the host may not hold it twice.
        for index, blob in sorted(self._owed.items(), key=lambda owed: owed[1], reverse=True):
            copies[id(objects[index])] = copy = torch.UntypedStorage(blob.size, device="cpu")
            self.snapshot.get(blob, HostMemory(copy, copy.data_ptr(), blob.size))
            self.snapshot.clear(blob.offset)
        tensors: list[Any] = [value for value in gc.get_objects() if is_a(value, torch.Tensor)]
        with torch._C.DisableTorchFunction():
            for tensor in filter(torch._C._has_storage, tensors):
                if (copy := copies.get(id(tensor.untyped_storage()))) is not None:
                    where = tensor.storage_offset(), tensor.shape, tensor.stride()
                    with torch.inference_mode(tensor.is_inference()):
                        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
                        tensor.data = empty.set_(copy, *where)
        names = sorted({f"`{self.originals.table.root(index)}`" for index in self._owed})
        self._owed.clear()
        taken = self._problem.startswith("OutOfMemoryError")
        why = "something else took it" if taken else self._problem
        return (
            f"The GPU memory that was lent could not be refilled ({why}), so tensors of "
            f"{', '.join(names)} are now on the CPU, with their values intact. Move them back "
            "with `.to(...)`."
        )
