"""What a kernel requires of one tensor, and ways to go through a large tensor in parts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch import Tensor

if TYPE_CHECKING:
    from ipycudaguard.report import Kind

# The host tests a range, and describes a tensor, this many elements at a time.
CHUNK = 1 << 18

Role = Literal["row", "class", "index", "offset", "probability", "other"]


@dataclass(slots=True)
class Requirement:
    """The values of `tensor` lie in `low` to `high`, ends included. NaN never does.

    Where a range cannot say it, `bad` marks the wrong values instead, or `total` is a count that
    must lie in the range. `headline` is a template: diagnose/launch_report.py fills it.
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


def chunks(tensor: Tensor, most: int = CHUNK) -> Iterator[Tensor]:
    """Views of at most `most` elements that cover `tensor` in row-major order."""
    if tensor.numel() <= most:
        yield tensor
    elif rows := most // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in range(len(tensor)):
            yield from chunks(tensor[row], most)


def unexpanded(tensor: Tensor) -> Tensor:
    """Each stored value once: reductions would copy an expanded tensor at its full size."""
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return tensor
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)
