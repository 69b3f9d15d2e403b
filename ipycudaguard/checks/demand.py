"""What a kernel demands of one tensor, and the test of several demands with a single wait."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ipycudaguard.report import Kind

# A range is tested, and a tensor described, this many elements at a time.
CHUNK = 1 << 18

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
    owners: list[Demand] = []

    def probes() -> Iterator[Tensor]:
        for demand in demands:
            for scalar in _probe(demand):
                owners.append(demand)
                yield scalar

    for value, demand in zip(read(probes()), owners, strict=True):
        if value if demand.bad is not None else not demand.allows(value):
            return demand
    return None


def read(scalars: Iterable[Tensor]) -> list[float]:
    """The values of 0-d tensors. Those on the device come back in one copy."""
    # Host scalars are let go at once: kept, each would pin a chunk's freed memory in the heap.
    found = [scalar.item() if scalar.is_cpu else scalar for scalar in scalars]
    remote = [value for value in found if isinstance(value, Tensor)]
    if len({scalar.dtype for scalar in remote}) > 1:
        remote = [scalar.double() for scalar in remote]
    values = iter(torch.stack(remote).tolist() if remote else ())
    return [next(values) if isinstance(value, Tensor) else value for value in found]


def extremes(tensor: Tensor) -> Iterator[Tensor]:
    """Least and greatest values, in pairs. A reduction copies what is not contiguous."""
    tensor = unexpanded(tensor)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    for part in (tensor,) if tensor.is_contiguous() else chunks(tensor):
        yield from part.aminmax()


def _probe(demand: Demand) -> Iterator[Tensor]:
    tensor = demand.tensor
    if demand.total is not None:
        yield demand.total
    elif not tensor.numel():
        return
    elif demand.bad is not None:
        yield unexpanded(demand.bad).any()
    elif demand.only is not None:
        # Every range that skips values holds 0, so 0 can stand in for them.
        for part, only in zip(chunks(tensor), chunks(demand.only), strict=True):
            yield from (part * only).aminmax()
    elif demand.exempt is not None:
        for part in chunks(tensor):
            yield from part.masked_fill(part == demand.exempt, 0).aminmax()
    else:
        yield from extremes(tensor)
