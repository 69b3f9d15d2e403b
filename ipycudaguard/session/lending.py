"""`--lend`: the kernel's device storages are emptied while the worker runs, then refilled."""

import gc
import sys
from typing import Any

from ipycudaguard.compat import pytorch
from ipycudaguard.diagnose.exceptions import shortage, summary
from ipycudaguard.introspection import is_a
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.memory import Blob, BlobFile, HostMemory
from ipycudaguard.state.graph.table import ObjectTable


class Loan:
    def __init__(self, table: ObjectTable, blobs: dict[int, Blob], snapshot: BlobFile) -> None:
        self.table, self.snapshot = table, snapshot
        objects = table.objects
        on_device = (i for i in blobs if table.memory(i).device.startswith("cuda"))
        self.blobs = {index: blobs[index] for index in on_device if objects[index].resizable()}
        self._owed: dict[int, Blob] = {}
        self._problem = ""
        self._out_of_memory = False

    def lend(self) -> None:
        try:
            for index, blob in self.blobs.items():
                self._owed[index] = blob
                self.table.objects[index].resize_(0)
            if self.blobs:
                sys.modules["torch"].cuda.empty_cache()
        except BaseException as error:
            raise GuardRefused(note("lend-failed", reason=summary(error))) from None

    def refill(self) -> bool:
        """Returns whether everything is back. Whatever goes wrong, the rest stays owed."""
        for index, blob in list(self._owed.items()):
            storage = self.table.objects[index]
            try:
                if storage.nbytes() != blob.size:
                    storage.resize_(blob.size)
                self.snapshot.get(blob, self.table.memory(index))
            except BaseException as error:
                self._problem, self._out_of_memory = summary(error), shortage(error) == "memory"
            else:
                del self._owed[index]
        return not self._owed

    def rescue(self) -> str:
        """The GPU will not take them back. Point the emptied tensors at copies on the host."""
        torch, objects = sys.modules["torch"], self.table.objects
        copies = {}
        # From the end, giving up the snapshot as it is read: the host may not hold it twice.
        for index, blob in sorted(self._owed.items(), key=lambda owed: owed[1], reverse=True):
            copies[id(objects[index])] = copy = torch.UntypedStorage(blob.size, device="cpu")
            self.snapshot.get(blob, HostMemory(copy, copy.data_ptr(), blob.size))
            self.snapshot.clear(blob.offset)
        tensors: list[Any] = [value for value in gc.get_objects() if is_a(value, torch.Tensor)]
        with pytorch.no_torch_function():
            for tensor in filter(pytorch.has_storage, tensors):
                if (copy := copies.get(id(tensor.untyped_storage()))) is not None:
                    where = tensor.storage_offset(), tensor.shape, tensor.stride()
                    with torch.inference_mode(tensor.is_inference()):
                        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
                        tensor.data = empty.set_(copy, *where)
        names = sorted({f"`{self.table.root(index)}`" for index in self._owed})
        self._owed.clear()
        why = "something else took it" if self._out_of_memory else self._problem
        return note("loan-on-cpu", reason=why, names=", ".join(names))
