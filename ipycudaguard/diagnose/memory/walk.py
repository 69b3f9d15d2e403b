"""Finds which variable keeps each block of the GPU's memory alive.

It follows the collector's own references, so none of the user's code runs, and it allocates
nothing on the device.
"""

import enum
import gc
import itertools
import sys
import time
import types
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ipycudaguard.compat import bare, inspection, pytorch
from ipycudaguard.introspection import attributes, defining_module, is_a, module_dict, package
from ipycudaguard.report import Holder
from ipycudaguard.report.model import HolderKind

SECONDS = 1.5
# Each root gets this many objects before any gets more, so that one large list hides no tensor.
_FIRST_TURN, _AT_ONCE = 50_000, 20_000
# The way through these leads to everything in the process.
_MACHINERY = frozenset("IPython ipykernel ipywidgets asyncio tornado zmq logging traitlets".split())
_LEAVES = (types.ModuleType, types.CodeType, types.BuiltinFunctionType, type)


class _Sort(enum.Enum):
    LEAF, PLAIN, TENSOR, STORAGE, OPTIMIZER, FRAME = range(6)


@dataclass(eq=False)
class Root:
    """`kind` is given to all that the root holds. Without it, each tensor's own use decides."""

    name: str
    value: Any
    kind: HolderKind | None = None
    where: str | None = None
    pending: list[Any] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    # The bytes by device and kind, the graphs that it keeps, and the shapes of its parameters.
    held: Counter[tuple[int, HolderKind]] = field(default_factory=Counter)
    graphs: int = 0
    parameters: Counter[tuple[int, ...]] = field(default_factory=Counter)


class Walk:
    """A block counts once, for the first root that reaches it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.complete = True
        self._blocks = inspection.allocated_blocks()
        self._deadline = time.monotonic() + SECONDS
        modules = (m for m in list(sys.modules.values()) if is_a(m, types.ModuleType))
        self._seen = {id(namespace), id(sys.modules), *(id(module_dict(m)) for m in modules)}
        self._sorts: dict[int, _Sort] = {}
        self._nodes: set[Any] = set()
        self._namespace = namespace

    def charge(self, roots: list[Root]) -> None:
        """Tensors go to whoever holds them directly, before any goes to the keeper of a graph."""
        with pytorch.no_torch_function():
            for root in roots:
                root.pending = [root.value]
            for most in (_FIRST_TURN, sys.maxsize):
                for root in roots:
                    self._follow(root, most)
            for root in roots:
                self._follow_graphs(root)

    def unclaimed(self) -> int:
        return sum(block.size for block in self._blocks.values())

    def _follow(self, root: Root, most: int) -> None:
        seen, sorts, pending = self._seen, self._sorts, root.pending
        while pending and most > 0:
            if most > _FIRST_TURN and time.monotonic() > self._deadline:
                self.complete = False
                pending.clear()
                return
            batch, plain = pending[-_AT_ONCE:], []
            del pending[-_AT_ONCE:]
            most -= len(batch)
            for value in batch:
                if id(value) not in seen:
                    seen.add(id(value))
                    sort = sorts.get(id(type(value))) or self._sort(type(value))
                    if sort is _Sort.PLAIN:
                        plain.append(value)
                    elif sort is not _Sort.LEAF:
                        self._visit(root, value, sort)
            # The collector does not track what can hold no other object, such as a dict of numbers.
            pending += filter(gc.is_tracked, gc.get_referents(*plain))

    def _sort(self, cls: type) -> _Sort:
        if issubclass(cls, _LEAVES) or package(defining_module(cls)) in _MACHINERY:
            sort = _Sort.LEAF
        else:
            special = {
                Tensor: _Sort.TENSOR,
                torch.UntypedStorage: _Sort.STORAGE,
                torch.optim.Optimizer: _Sort.OPTIMIZER,
                types.FrameType: _Sort.FRAME,
            }
            sort = next((s for base, s in special.items() if issubclass(cls, base)), _Sort.PLAIN)
        self._sorts[id(cls)] = sort
        return sort

    def _visit(self, root: Root, value: Any, sort: _Sort) -> None:
        if sort is _Sort.STORAGE:
            self._take(root, value, "tensors")
        elif sort is _Sort.TENSOR:
            self._tensor(root, value, "tensors")
        elif sort is _Sort.FRAME:
            # Its callers are the shell's frames, and a cell's own locals are the user's variables.
            if value.f_locals is not value.f_globals:
                root.pending += list(value.f_locals.values())
        else:
            state = attributes(value).get("state")
            for entry in dict.values(state) if is_a(state, dict) else ():  # type: ignore[arg-type]
                for part in dict.values(entry) if is_a(entry, dict) else ():
                    if is_a(part, Tensor):
                        self._tensor(root, part, "optimizer state")
            root.pending += gc.get_referents(value)

    def _tensor(self, root: Root, tensor: Any, kind: HolderKind) -> None:
        is_parameter = is_a(tensor, torch.nn.Parameter)
        if self._take_tensor(root, tensor, "parameters" if is_parameter else kind) and is_parameter:
            root.parameters[tuple(bare.attribute(tensor, "shape"))] += 1
        if (node := bare.attribute(tensor, "grad_fn")) is not None:
            root.nodes.append(node)
        keeps_gradient = node is None or bare.attribute(tensor, "retains_grad")
        if keeps_gradient and (gradient := bare.attribute(tensor, "grad")) is not None:
            self._take_tensor(root, gradient, "gradients")
        root.pending += attributes(tensor).values()  # A wrapper's tensors are its attributes.

    def _take_tensor(self, root: Root, tensor: Any, kind: HolderKind) -> bool:
        tensor = bare.plain(bare.shard(tensor))
        if not tensor.is_cuda or pytorch.is_wrapped(tensor):
            return False
        parts = inspection.sparse_parts(tensor) if tensor.is_sparse else [tensor]
        storages = [part.untyped_storage() for part in parts if inspection.has_storage(part)]
        return sum(self._take(root, storage, kind) for storage in storages) > 0

    def _take(self, root: Root, storage: Any, kind: HolderKind) -> bool:
        block = self._blocks.pop(torch.UntypedStorage.data_ptr(storage), None)
        if block:
            root.held[block.device, root.kind or kind] += block.size
        return block is not None

    def _follow_graphs(self, root: Root) -> None:
        while root.nodes:
            pending, before = [root.nodes.pop()], root.held.total()
            # `total += loss` keeps each step's graph in one chain of additions.
            steps = 1
            while pending and time.monotonic() < self._deadline + 0.3:
                if (node := pending.pop()) is None or node in self._nodes:
                    continue
                self._nodes.add(node)
                earlier = [function for function, _ in node.next_functions]
                steps += inspection.adds_scalars(node)
                pending += earlier
                for saved in inspection.saved_by(node):
                    if is_a(saved, Tensor):
                        is_parameter = is_a(saved, torch.nn.Parameter)
                        kind: HolderKind = "parameters" if is_parameter else "saved activations"
                        self._take_tensor(root, saved, kind)
            self.complete &= not pending
            root.graphs += steps * (root.held.total() > before)


def holders(roots: Iterable[Root], device: int) -> list[Holder]:
    """Largest first."""
    found = (
        (Holder(root.name, size, kind, root.where, root.graphs * (kind == "saved activations"))
         for (card, kind), size in root.held.items() if card == device)
        for root in roots
    )  # fmt: skip
    return sorted(itertools.chain.from_iterable(found), key=lambda holder: -holder.bytes)
