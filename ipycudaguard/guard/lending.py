"""`--lend`: the kernel's device storages are emptied while the worker runs, then refilled."""

import gc
import sys
import weakref
from bisect import bisect_left
from typing import Any, NamedTuple

from ipycudaguard.compat import pytorch, torch_for_worker
from ipycudaguard.diagnose.exceptions import shortage, summary
from ipycudaguard.diagnose.memory import statistics
from ipycudaguard.guard.addresses import exported, live_objects, live_tensors
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.kinds import Kind
from ipycudaguard.state.graph.memory import Blob, BlobFile, HostMemory
from ipycudaguard.state.graph.table import ObjectTable

_WORTH_MOVING = 32 << 20


class _Debt(NamedTuple):
    storage: Any
    blob: Blob
    kind: Kind
    variable: str


class Loan:
    def __init__(self, table: ObjectTable, blobs: dict[int, Blob], snapshot: BlobFile) -> None:
        self.snapshot = snapshot
        on_device = (i for i in blobs if table.memory(i).device.startswith("cuda"))
        self.blobs = {i: blobs[i] for i in on_device if table.objects[i].resizable()}
        self._owed = {
            index: _Debt(table.objects[index], blob, table.owners[index], table.root(index))
            for index, blob in self.blobs.items()
        }
        self.freed = 0
        self._problem = ""
        self._out_of_memory = False

    def lend(self) -> None:
        """Empty the storages, and give their memory to the driver."""
        if not self._owed:
            return
        try:
            addresses = sorted(debt.storage.data_ptr() for debt in self._owed.values())
            before = statistics.reserved()
            self.empty()
            self._move_neighbours(addresses)
            self.freed = before - statistics.reserved()
        except BaseException as error:
            raise GuardRefused(note("lend-failed", reason=summary(error))) from None

    def empty(self) -> None:
        for debt in self._owed.values():
            debt.storage.resize_(0)
        sys.modules["torch"].cuda.empty_cache()

    def drop_freed(self) -> None:
        """A storage that only this loan still holds needs no refill."""
        alive = {i: d._replace(storage=weakref.ref(d.storage)) for i, d in self._owed.items()}
        self._owed = {}
        gc.collect()
        debts = {index: debt._replace(storage=debt.storage()) for index, debt in alive.items()}
        self._owed = {index: debt for index, debt in debts.items() if debt.storage is not None}

    def _move_neighbours(self, addresses: list[int]) -> None:
        """One small tensor keeps a whole segment from the driver, so it is moved out."""
        torch = sys.modules["torch"]
        if torch.cuda.get_allocator_backend() != "native":  # The others list no segments.
            return
        spans = [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in torch.cuda.memory_snapshot()
            if segment["total_size"] - segment["allocated_size"] > _WORTH_MOVING
        ]
        spans = [
            s for s in spans if bisect_left(addresses, s.start) < bisect_left(addresses, s.stop)
        ]
        if not spans:
            return
        torch_for_worker.free_workspaces()
        tensors = live_tensors(live_objects())
        with pytorch.no_torch_function():
            storages = {id(s): s for s in map(torch.Tensor.untyped_storage, tensors)}
        neighbours = [
            storage
            for storage in storages.values()
            if storage.is_cuda
            and storage.resizable()
            and any(storage.data_ptr() in s for s in spans)
        ]
        pinned = set(map(id, exported(neighbours, tensors)))
        neighbours = [storage for storage in neighbours if id(storage) not in pinned]
        copies = [(storage, storage.cpu()) for storage in neighbours]
        try:
            for storage in neighbours:
                storage.resize_(0)
            torch.cuda.empty_cache()
        finally:
            for storage, copy in copies:
                storage.resize_(copy.nbytes())
                storage.copy_(copy)

    def refill(self) -> bool:
        """Returns whether everything is back. Whatever goes wrong, the rest stays owed."""
        for index, (storage, blob, kind, _) in list(self._owed.items()):
            assert kind.memory
            try:
                if storage.nbytes() != blob.size:
                    storage.resize_(blob.size)
                self.snapshot.get(blob, kind.memory(storage))
            except BaseException as error:
                self._problem, self._out_of_memory = summary(error), shortage(error) == "memory"
            else:
                del self._owed[index]
        return not self._owed

    def rescue(self) -> str:
        """The GPU will not take them back. Point the emptied tensors at copies on the host."""
        torch = sys.modules["torch"]
        copies = {}
        # From the end, giving up the snapshot as it is read: the host may not hold it twice.
        for storage, blob, _, _ in sorted(self._owed.values(), key=lambda debt: -debt.blob.offset):
            copies[id(storage)] = copy = torch.UntypedStorage(blob.size, device="cpu")
            self.snapshot.get(blob, HostMemory(copy, copy.data_ptr(), blob.size))
            self.snapshot.clear(blob.offset)
        with pytorch.no_torch_function():
            for tensor in live_tensors(live_objects()):
                if (copy := copies.get(id(tensor.untyped_storage()))) is not None:
                    where = tensor.storage_offset(), tensor.shape, tensor.stride()
                    with torch.inference_mode(tensor.is_inference()):
                        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
                        tensor.data = empty.set_(copy, *where)
        names = sorted({f"`{debt.variable}`" for debt in self._owed.values()})
        self._owed.clear()
        why = "something else took it" if self._out_of_memory else self._problem
        return note("loan-on-cpu", reason=why, names=", ".join(names))
