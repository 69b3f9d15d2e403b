"""Finds what depends on a tensor's address on the GPU, which a loan would change."""

import gc
import sys
from collections import Counter
from typing import Any

from ipycudaguard.compat import inspection, pytorch, references
from ipycudaguard.introspection import is_a
from ipycudaguard.proxy.server import user_threads
from ipycudaguard.report.messages import note


def live_objects() -> list[Any]:
    """The collector does not list what `gc.freeze` has hidden, so references are followed to it."""
    found = gc.get_objects()
    frontier, seen = [*found, sys.modules], set(map(id, found))
    while frontier and gc.get_freeze_count():
        reached = filter(gc.is_tracked, gc.get_referents(*frontier))
        new = {id(value): value for value in reached if id(value) not in seen}
        seen.update(new)
        found += (frontier := list(new.values()))
    return found


def live_tensors(objects: list[Any]) -> list[Any]:
    tensors = (value for value in objects if is_a(value, sys.modules["torch"].Tensor))
    return [t for t in tensors if inspection.has_storage(t) and not pytorch.is_wrapped(t)]


def obstacle(storages: dict[str, list[Any]]) -> str | None:
    """Why these storages, by variable, must keep their addresses unless the user says otherwise."""
    if user_threads():
        return note("thread-bars-loan")
    torch, objects = sys.modules["torch"], live_objects()
    for kind in {id(type(value)): type(value) for value in objects}.values():
        if issubclass(kind, torch.cuda.CUDAGraph.__base__):
            return note("graph-bars-loan")
        # CuPy and Numba take a tensor's address through this, and PyTorch keeps no record of it.
        is_array = any("__cuda_array_interface__" in vars(base) for base in kind.__mro__)
        if is_array and not issubclass(kind, torch.Tensor):
            return note("array-bars-loan", type=kind.__name__)
    everything = [storage for group in storages.values() for storage in group]
    pinned = set(map(id, exported(everything, live_tensors(objects))))
    names = (name for name, group in storages.items() if not pinned.isdisjoint(map(id, group)))
    return next((note("export-bars-loan", name=name) for name in names), None)


def exported(storages: list[Any], tensors: list[Any]) -> list[Any]:
    """Those whose tensors native code holds, other than as a gradient, a base or in a graph.

    That is how DLPack holds what it has exported. Every doubt counts as an export.
    """
    with pytorch.no_torch_function():
        known, holders = _with_native_holders(tensors)
        on_storage: dict[int, list[Any]] = {id(storage): [] for storage in storages}
        for tensor in known:
            on_storage.get(id(tensor.untyped_storage()), []).append(tensor)
        return [
            storage
            for storage in storages
            if pytorch.tensors_on(storage) != len(own := on_storage[id(storage)])
            or any(references.in_native_code(t, holders[id(t)]) != holders[id(t)] for t in own)
        ]


def _with_native_holders(tensors: list[Any]) -> tuple[list[Any], Counter[int]]:
    """These tensors and those that PyTorch holds for them, with how often it holds each, by id."""
    known, holders, nodes = {id(t): t for t in tensors}, Counter[int](), set()
    pending = list(known.values())
    while pending:
        held, tensor = [], pending.pop()
        if tensor.grad_fn is None or tensor.retains_grad:
            held.append(tensor.grad)
        held.append(references.base_of(tensor))
        graph = [tensor.grad_fn]
        for node in graph:
            if node is not None and node not in nodes:
                nodes.add(node)
                graph += [earlier for earlier, _ in node.next_functions]
                held += inspection.saved_tensors(node)
        for other in live_tensors(held):
            holders[id(other)] += 1
            if id(other) not in known:
                known[id(other)] = other
                pending.append(other)
    return list(known.values()), holders
