"""Tensors, as views on storages, with their gradients, hooks and version counters."""

import contextlib
import math
import multiprocessing
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ipycudaguard.compat import driver, inspection, pytorch, torch_for_worker
from ipycudaguard.state.containers import Inline, write_dict
from ipycudaguard.state.graph.kinds import Description, Kind, Unmovable, pairs
from ipycudaguard.state.graph.memory import CHUNK, Block, HostMemory, Reader
from ipycudaguard.state.graph.reducers import arrays
from ipycudaguard.state.graph.reducers.hooks import reducer_for
from ipycudaguard.state.graph.reducers.objects import by_hooks, set_class
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces
from ipycudaguard.state.graph.reducers.torch_runtime import cut, name_cut

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


class DeviceMemory:
    """A storage's bytes on an accelerator, moved through the host one chunk at a time."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.device = storage, str(storage.device)
        self.address, self.size = storage.data_ptr(), storage.nbytes()

    def _windows(self) -> Iterator[tuple[int, torch.UntypedStorage, torch.UntypedStorage]]:
        host = torch.UntypedStorage(min(self.size, CHUNK), device="cpu")
        for start in range(0, self.size, CHUNK):
            size = min(CHUNK, self.size - start)
            yield start, self.storage[start : start + size], host[:size]

    def chunks(self) -> Iterator[memoryview]:
        for _, window, host in self._windows():
            host.copy_(window)
            yield HostMemory(host, host.data_ptr(), host.nbytes()).view()

    def load(self, read: Reader) -> None:
        for start, window, host in self._windows():
            read(HostMemory(host, host.data_ptr(), host.nbytes()).view(), start)
            window.copy_(host)


def _memory(storage: torch.UntypedStorage) -> Block:
    if storage.device.type == "cpu":
        return HostMemory(storage, storage.data_ptr(), storage.nbytes(), storage.resizable())
    return DeviceMemory(storage)


def _make_storage(size: int, device: str, pinned: bool = False) -> torch.UntypedStorage:
    # Through the factory, which starts CUDA and honours a replay's device mapping.
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned).untyped_storage()


def _resize(storage: torch.UntypedStorage, size: int, shared: bool = False) -> None:
    if storage.nbytes() != size:
        storage.resize_(size)
    if shared:
        storage.share_memory_()


def _borrow(owner: Any, offset: int, size: int) -> torch.UntypedStorage:
    return torch.from_numpy(arrays.bytes_of(owner)[offset : offset + size]).untyped_storage()


STORAGE = Kind("torch.storage", _make_storage, _resize, _memory, loose=1)
BORROWED = Kind("torch.borrowed storage", _borrow)


@reduces(torch.UntypedStorage)
def _storage(storage: torch.UntypedStorage, encoder: EncoderView) -> Description:
    size, device, table = storage.nbytes(), storage.device, encoder.table
    if device.type == "meta":
        raise Unmovable
    is_shared = device.type == "cpu" and table.stays and storage.is_shared()
    # A loader's processes are daemons, and write only to batches that are not yet handed over.
    if is_shared and any(not child.daemon for child in multiprocessing.active_children()):
        table.note(storage, "shared-with-others")
    borrows = device.type == "cpu" and not storage.resizable()
    if borrows and (shared := arrays.shared_bytes(storage, storage.data_ptr(), size, encoder)):
        return Description(BORROWED, (*shared, size))
    args, content = [size, str(device)], [size]
    if device.type == "cpu" and not table.is_saved:  # A recovery file must open with no GPU.
        # `pin_memory` starts the driver, but not `torch.cuda`. A dead context would raise.
        has_driver = torch.cuda.is_initialized() or driver.has_started()
        if has_driver and not table.device_is_lost and storage.is_pinned():
            args.append(True)
        # The copy is shared too, so that what a fork writes to it is seen.
        if storage.is_shared() and _fits_shared_memory(size):
            content.append(True)
        elif storage.is_shared():
            table.note(storage, "no-shared-memory")
    return Description(STORAGE, args, content)


def _fits_shared_memory(size: int) -> bool:
    """A container may have only 64 MB of it, and a loader's next batches need room too."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").free >= 2 * size
    return True


def _geometry(tensor: torch.Tensor) -> Inline:
    """What `_build` needs to make the same view again."""
    if type(tensor) is not torch.Tensor:  # whose subclass may hide its shape
        tensor = torch.Tensor.detach(tensor)
    shape = Inline(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        return Inline(("coo", shape, *inspection.sparse_parts(tensor), tensor.is_coalesced()))
    if tensor.layout in _COMPRESSED:
        parts = [getattr(tensor.detach(), name)() for name in _COMPRESSED[tensor.layout]]
        return Inline(("compressed", shape, tensor.layout, *parts, tensor.detach().values()))
    if tensor.is_quantized:
        make, args = torch_for_worker.reduce_quantized(tensor)
        return Inline(("quantized", make, tensor.untyped_storage(), tensor.dtype, *args[1:5]))
    where = (tensor.storage_offset(), shape, Inline(tensor.stride()), tensor.dtype)
    storage = None if tensor.is_meta else tensor.untyped_storage()
    return Inline(("strided", storage, *where, tensor.is_conj(), tensor.is_neg()))


def _unchecked_on(values: torch.Tensor) -> dict[str, Any]:
    return {"device": values.device, "check_invariants": False}


def _build(family: str, *parts: Any) -> torch.Tensor:
    if family == "strided":
        storage, offset, shape, stride, dtype, conjugate, negative = parts
        if storage is None:
            view = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        else:
            view = torch.empty(0, dtype=dtype, device=storage.device)
            view.set_(storage, offset, shape, stride)
        torch_for_worker.set_lazy_flags(view, conjugate, negative)
        return view
    with warnings.catch_warnings(action="ignore"):  # the user has seen these once
        if family == "coo":
            shape, indices, values, coalesced = parts
            made = torch.sparse_coo_tensor(indices, values, shape, **_unchecked_on(values))
            return torch_for_worker.mark_coalesced(made, coalesced)
        if family == "compressed":
            shape, layout, compressed, plain, values = parts
            options = _unchecked_on(values) | {"layout": layout}
            return torch.sparse_compressed_tensor(compressed, plain, values, shape, **options)
        make, storage, dtype, *where = parts
        typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
        quantized: torch.Tensor = make(typed, *where, False, {})
        return quantized


def _make_tensor(cls: Any, geometry: list[Any], inference: bool, family: str) -> torch.Tensor:
    with pytorch.no_torch_function(), torch.inference_mode(inference):
        data = _build(*geometry)
        tensor = data if cls is torch.Tensor else torch_for_worker.make_subclass(cls, data)
    if not inference:
        torch_for_worker.set_version(tensor, 0)
    return tensor


def _same_view(tensor: torch.Tensor, geometry: list[Any]) -> bool:
    present = _geometry(tensor)
    return geometry[0] == "strided" and present[1] is geometry[1] and present[2:] == geometry[2:]


def _fill_tensor(tensor: Any, cls: type, geometry: list[Any], *content: Any) -> None:
    version, requires_grad, graph, grad, grad_dtype, hooks, late_hooks, *attributes = content
    inference = version is None
    with pytorch.no_torch_function(), torch.inference_mode(inference), torch.no_grad():
        before = 0 if inference else torch_for_worker.version(tensor)
        if geometry[0] == "compressed":  # which ignores an assignment to `data`
            data = _build(*geometry)
            tensor.resize_as_sparse_(data).copy_(data)
        elif not _same_view(tensor, geometry):
            tensor.data = _build(*geometry)
        present = tensor.grad_fn and type(tensor.grad_fn).__name__
        if graph and (present != graph or version > before):
            cut(tensor, graph)
        elif not graph:
            if present:
                tensor.detach_()
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        if grad_dtype:
            tensor.grad_dtype = grad_dtype[0]
        if grad is not None and graph:
            tensor.retain_grad()
        if (not graph or tensor.retains_grad) and tensor.grad is not grad:
            tensor.grad = grad
        torch_for_worker.set_hooks(tensor, hooks, late_hooks)
        if not inference:
            torch_for_worker.set_version(tensor, max(version, before))
    set_class(tensor, cls)
    write_dict(vars(tensor), *attributes)


TENSOR = Kind("torch.tensor", _make_tensor, _fill_tensor, loose=2, set_path=name_cut)


@reduces(torch.Tensor)
def _tensor(tensor: Any, encoder: EncoderView) -> Description:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return by_hooks(tensor, encoder)  # a wrapper, whose tensors are its attributes
    with pytorch.no_torch_function():
        if tensor.is_nested or tensor.is_mkldnn:
            return by_hooks(tensor, encoder)
        geometry, inference = _geometry(tensor), tensor.is_inference()
        if geometry[0] == "strided" and geometry[1] is not None:
            whole = math.prod(geometry[3]) * tensor.element_size() == geometry[1].nbytes()
            if whole:  # so that the bytes count for the model, and not for a view of one row
                encoder.table.credit(geometry[1], tensor)
        graph = tensor.grad_fn and type(tensor.grad_fn).__name__
        grad_dtype = tensor.dtype if graph else getattr(tensor, "grad_dtype", tensor.dtype)
        version = None if inference else torch_for_worker.version(tensor)
        grad = tensor.grad if not graph or tensor.retains_grad else None
        own_dtype = Inline([grad_dtype] if grad_dtype != tensor.dtype else [])
        autograd = (
            version,
            tensor.requires_grad,
            graph,
            grad,
            own_dtype,
            *torch_for_worker.hooks(tensor),
        )
        args = cls, geometry, inference, f"{geometry[0]} {tensor.is_meta}"
        return Description(TENSOR, args, (cls, geometry, *autograd, *pairs(vars(tensor))))


@reduces(torch.utils.data.DataLoader)
def _loader(loader: Any, encoder: EncoderView) -> Description:
    """A loader's processes cannot leave the worker, and the loader must not keep their remains."""
    if not encoder.table.stays and torch_for_worker.has_own_processes(loader):
        encoder.table.note(loader, "loader-restarts")
        if encoder.table.set_aside is not None:
            encoder.table.set_aside.append((vars(loader), dict(vars(loader))))
        torch_for_worker.forget_processes(loader)
    return reducer_for(type(loader))(loader, encoder)
