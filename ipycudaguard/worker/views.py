"""A copy of a view shares its base's memory, but autograd does not know it for a view."""

from collections import Counter
from itertools import islice

import torch

from ipycudaguard.compat import pytorch
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.table import ObjectTable


def notes(table: ObjectTable, updated: list[int], sent: int) -> list[str]:
    """A tracked op in place would have put the other tensors on that memory into the graph too.

    The kernel sent the indexes below `sent`.
    """
    with pytorch.no_torch_function():
        changed = ((index, table.objects[index]) for index in updated)
        in_graph = ((index, t) for index, t in changed if _is_dense(t) and t.grad_fn)
        # A history that was cut at the crossing knows the tensor's path, and a new one does not.
        tracked = [(index, t) for index, t in in_graph if not hasattr(t.grad_fn, "path")]
        if not tracked:
            return []
        copies = (value for index, value in table.objects.items() if index < sent)
        users = Counter(t.untyped_storage().data_ptr() for t in copies if _is_dense(t))
        shared = (index for index, t in tracked if users[t.untyped_storage().data_ptr()] > 1)
        return [note("view-in-graph", path=table.path(index)) for index in islice(shared, 1)]


def _is_dense(value: torch.Tensor) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_meta
