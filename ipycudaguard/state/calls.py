"""The arguments and the result of one call on an object that stayed in the kernel.

Data crosses as a copy that lasts for the call, so that logging a weight does not commit it and a
long loop holds no batches. What has an identity to keep goes through the cell's own table.
"""

from __future__ import annotations

import types
import weakref
from collections import UserDict, deque
from typing import Any

from ipycudaguard.state.encode import Walk
from ipycudaguard.state.kinds import Description, Kind, is_a
from ipycudaguard.state.reducers.registry import qualified
from ipycudaguard.state.replica import Replica

PROXY = Kind("proxy", object, by_reference=True)
SHARED = Kind("shared", object, by_reference=True)

_BULK = {
    "torch.Tensor",
    "torch.storage.UntypedStorage",
    "torch.nn.modules.module.Module",
    "numpy.ndarray",
    "pandas.core.generic.NDFrame",
}
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, bytearray, UserDict)


def is_bulk(value: object) -> bool:
    """Whether this is, or holds, memory that is too dear to compare at every call."""
    return not _BULK.isdisjoint(map(qualified, type(value).__mro__))


class Call(Replica):
    """One side's table for one call. `shared` lists what crosses through the cell's table."""

    def __init__(self, cell: Replica) -> None:
        super().__init__(cell.atlas)
        self.cell, self.stays, self.reducers = cell, cell.stays, cell.reducers
        self.shared: list[Any] = []
        # The id of an attribute's value, which the cell may go on to mutate.
        self.pinned = 0
        self.makers[SHARED.name] = self.shared.__getitem__

    def divert(self, value: object, walk: Walk) -> Description | None:
        if not self._has_identity(value, walk):
            return None
        self.shared.append(value)
        return Description(SHARED, (len(self.shared) - 1,))

    def _has_identity(self, value: object, walk: Walk) -> bool:
        if id(value) in self.copied:
            return False
        known = id(value) in self.cell.table.indexes
        if id(value) == self.pinned or (
            known and (self.stays or id(value) not in self.cell.copied)
        ):
            return True
        if is_a(value, _CONTAINERS) or is_bulk(value):
            return False
        if not known and self.atlas.name(value):
            return False
        if known or callable(value) or is_a(value, (types.ModuleType, *weakref.ProxyTypes)):
            return True
        return not walk.can_move(value)
