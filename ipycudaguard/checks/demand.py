"""What a kernel demands of one tensor, and the test of several demands with a single wait."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ipycudaguard.report import Kind

# No temporary that a check or a report makes has more elements than this.
CHUNK = 1 << 20

Role = Literal["row", "class", "index", "offset", "probability", "other"]


@dataclass(slots=True)
class Demand:
    """The values of `tensor` lie in `low` to `high`, ends included. NaN never does.

    Where a range cannot say it, `bad` marks the wrong values instead, or `total` is a count that
    must lie in the range. `headline` is a template: diagnose/stopped.py fills it in.
    """

    argument: str
    tensor: Tensor
    low: float | None
    high: float | None
    headline: str
    kind: Kind = "index"
    role: Role = "other"
    table: Tensor | None = None  # what the values index
    dim: int = 0
    size: int = 0
    exempt: int | None = None  # a value that the kernel skips
    only: Tensor | None = None  # a mask of the values that the kernel reads
    finite: bool = False
    bad: Tensor | None = None
    total: Tensor | None = None

    def allows(self, value: float) -> bool:
        return (
            not math.isnan(value)
            and (self.low is None or value >= self.low)
            and (self.high is None or value <= self.high)
            and not (self.finite and math.isinf(value))
        )


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most CHUNK elements that cover `tensor` in row-major order."""
    if tensor.numel() <= CHUNK:
        yield tensor
    elif rows := CHUNK // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in range(len(tensor)):
            yield from chunks(tensor[row])


def unexpanded(tensor: Tensor) -> Tensor:
    """Each stored value once: reductions would copy an expanded tensor at its full size."""
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return tensor
    return tensor.as_strided(
        [n if s else 1 for n, s in zip(tensor.shape, strides, strict=True)], strides
    )


def first_broken(demands: Sequence[Demand]) -> Demand | None:
    probes = [(demand, scalar) for demand in demands for scalar in _probe(demand)]
    for (demand, _), value in zip(probes, read([scalar for _, scalar in probes]), strict=True):
        if value if demand.bad is not None else not demand.allows(value):
            return demand
    return None


def read(scalars: Sequence[Tensor]) -> list[float]:
    """The values of 0-d tensors. Those on the device come back in one copy."""
    remote = [scalar for scalar in scalars if not scalar.is_cpu]
    if len({scalar.dtype for scalar in remote}) > 1:
        remote = [scalar.double() for scalar in remote]
    values = iter(torch.stack(remote).tolist() if remote else ())
    return [scalar.item() if scalar.is_cpu else next(values) for scalar in scalars]


def _probe(demand: Demand) -> Sequence[Tensor]:
    if demand.total is not None:
        return (demand.total,)
    tensor = demand.tensor
    if not tensor.numel():
        return ()
    if demand.bad is not None:
        return (unexpanded(demand.bad).any(),)
    if demand.exempt is None and demand.only is None:
        tensor = unexpanded(tensor)
        if tensor.is_contiguous():
            return tensor.aminmax()
        return [end for part in chunks(tensor) for end in part.aminmax()]
    if demand.only is None:
        exempt = demand.exempt or 0
        parts = ((part, part.eq(exempt)) for part in chunks(tensor))
    else:
        parts = ((p, ~only) for p, only in zip(chunks(tensor), chunks(demand.only), strict=True))
    # Every range that skips values holds 0, so 0 can stand in for them.
    return [end for part, skip in parts for end in part.masked_fill(skip, 0).aminmax()]
