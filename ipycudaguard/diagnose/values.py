"""Describes the values of a tensor of any size, one chunk at a time, on the host."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ipycudaguard.compat import bare, pytorch
from ipycudaguard.diagnose.context import dtype_name
from ipycudaguard.introspection import is_a
from ipycudaguard.report import Example, Histogram, Number, Offender, Window
from ipycudaguard.rules.reading import extremes, read
from ipycudaguard.rules.requirement import Requirement, chunks

T = TypeVar("T")

_MOST_EXAMPLES, _MOST_IMAGES = 32, 256
_MOST_BAD_VALUES = 8
_MOST_COUNTED = 256  # distinct bad values
_BINS = 32
_ROWS, _COLUMNS = 5, 9
MOST_VALUES = 1 << 24


def number(value: float) -> Number:
    """A value as strict JSON can hold it."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return int(value) if isinstance(value, bool) else value


def spell(value: Number | None) -> str:
    if isinstance(value, float):
        # Six digits would show 1.0000001 as 1, which is allowed.
        short = f"{value:.6g}"
        return short if float(short) == value or float(short) != 1 else repr(value)
    return "NaN" if value == "nan" else str(value)


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor is dense, real and not empty, so that it has a range."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex())
        and not pytorch.is_wrapped(tensor)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0
        and (tensor.dtype in _REDUCIBLE)
    )


_REDUCIBLE = frozenset(
    (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
) | {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def extent(tensor: Tensor) -> tuple[float, float] | None:
    """The least and greatest value. Both are NaN if any value is."""
    if not has_values(tensor := bare.plain(tensor)):
        return None
    ends = read(extremes(tensor.detach()))
    return functools.reduce(union, zip(ends[::2], ends[1::2], strict=True), None)


def union(
    one: tuple[float, float] | None, other: tuple[float, float] | None
) -> tuple[float, float] | None:
    ends = [*(one or ()), *(other or ())]
    if any(map(math.isnan, ends)):
        return math.nan, math.nan
    return (min(ends), max(ends)) if ends else None


def seen(ends: tuple[float, float] | None) -> list[Number] | None:
    return None if ends is None else [number(ends[0]), number(ends[1])]


def is_finite(tensor: Tensor) -> bool:
    return first_not_finite([tensor]) is None


def first_not_finite(tensors: list[Tensor]) -> Tensor | None:
    """It waits for each GPU only once."""
    real = [t for t in tensors if Tensor.is_floating_point(t) and has_values(bare.plain(t))]
    for device in dict.fromkeys(bare.attribute(tensor, "device") for tensor in real):
        own = (tensor for tensor in real if bare.attribute(tensor, "device") == device)
        ends = [(tensor, end) for tensor in own for end in extremes(bare.plain(tensor).detach())]
        for (tensor, _), end in zip(ends, read(end for _, end in ends), strict=True):
            if not math.isfinite(end):
                return tensor
    return None


def on_host(tensor: Tensor) -> np.ndarray:
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.detach().cpu().to(wide).numpy()


def _judge(
    requirement: Requirement, part: Tensor, bad: Tensor | None, only: Tensor | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, which of them the kernel reads, and which are bad."""
    values = np.atleast_1d(on_host(part))
    used = np.ones(values.shape, bool) if only is None else only.cpu().numpy().reshape(values.shape)
    if requirement.exempt is not None:
        used = used & (values != requirement.exempt)
    if bad is not None:
        return values, used, bad.cpu().numpy().reshape(values.shape)
    good = np.isfinite(values) if requirement.finite else values == values
    if requirement.low is not None:
        good &= values >= requirement.low
    if requirement.high is not None:
        good &= values <= requirement.high
    return values, used, used & ~good


def _scan(requirement: Requirement) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    given = requirement.bad, requirement.only
    masks = [itertools.repeat(None) if mask is None else chunks(mask) for mask in given]
    for part, bad, only in zip(chunks(requirement.tensor), *masks, strict=False):
        values, used, wrong = _judge(requirement, part, bad, only)
        yield values.ravel(), used.ravel(), wrong.ravel()


class _BadPlaces:
    """Each bad value's count and first positions. Of very many, the rarest and commonest."""

    def __init__(self) -> None:
        self.counts: Counter[Number] = Counter()
        self._positions: dict[Number, list[int]] = {}

    def add(self, values: np.ndarray, positions: np.ndarray) -> None:
        distinct, firsts, groups, counts = np.unique(
            values, return_index=True, return_inverse=True, return_counts=True
        )
        by_group, ends = positions[np.argsort(groups, kind="stable")], counts.cumsum()
        for group in _both_ends(np.lexsort((firsts, counts)).tolist()):
            value, found = number(distinct[group].item()), by_group[ends[group] - counts[group] :]
            self.counts[value] += int(counts[group])
            known = self._positions.setdefault(value, [])
            known += found[: min(counts[group], _MOST_EXAMPLES - len(known))].tolist()
        kept = _both_ends(self._rarest_first())
        self.counts = Counter({value: self.counts[value] for value in kept})
        self._positions = {value: self._positions[value] for value in kept}

    def examples(self, in_images: list[int]) -> list[int]:
        """One position for each value, the rare ones first, then those given, and further ones."""
        values = self._rarest_first()
        common = [value for value, _ in self.counts.most_common(_MOST_BAD_VALUES)]
        rare = [value for value in values if value not in common][: _MOST_EXAMPLES - len(common)]
        chosen = [self._positions[value] for value in values if value in (*rare, *common)]
        further = (position for positions in chosen for position in positions[1:])
        needed = dict.fromkeys([*(positions[0] for positions in chosen), *in_images])
        return list(needed | dict.fromkeys(further))[: max(len(needed), _MOST_EXAMPLES)]

    def _rarest_first(self) -> list[Number]:
        return sorted(self.counts, key=lambda value: (self.counts[value], self._positions[value]))


def _both_ends(items: list[T]) -> list[T]:
    half = _MOST_COUNTED // 2
    return items if len(items) <= _MOST_COUNTED else items[:half] + items[-half:]


def describe(requirement: Requirement, name: str | None, device: str) -> Offender:
    tensor = requirement.tensor
    count, start, places = 0, 0, _BadPlaces()
    # A mask's first bad values all lie in one row, so each image's first one is an example too.
    per_image, in_images = math.prod(tensor.shape[1:]) if tensor.dim() > 2 else 0, dict[int, int]()
    ends: list[float] = []
    good_ends: list[float] = []
    for values, used, bad in _scan(requirement):
        count += int(bad.sum())
        places.add(values[bad], positions := np.flatnonzero(bad) + start)
        if per_image and len(in_images) < _MOST_IMAGES:
            images, firsts = np.unique(positions // per_image, return_index=True)
            in_images = (
                dict(zip(images.tolist(), positions[firsts].tolist(), strict=True)) | in_images
            )
        start += len(values)
        ends += _ends(values[used & (values == values)])
        good_ends += _ends(values[used & ~bad & np.isfinite(values)])
    firsts_shown = places.examples(sorted(in_images.values())[:_MOST_IMAGES])
    bounds = [requirement.low, requirement.high]
    low, high = bounds
    empty = low is not None and high is not None and high < low
    return Offender(
        name,
        list(tensor.shape),
        dtype_name(tensor),
        device,
        valid=None if empty or bounds == [None, None] else list(bounds),
        seen=seen((min(ends), max(ends))) if ends else None,
        bad_count=count,
        examples=[_example(requirement, first) for first in firsts_shown],
        histogram=_histogram(requirement, good_ends, places.counts.most_common(_MOST_BAD_VALUES)),
    )


def _ends(values: np.ndarray) -> list[float]:
    return [values.min().item(), values.max().item()] if values.size else []


def _histogram(
    requirement: Requirement, good: list[float], bad: list[tuple[Number, int]]
) -> Histogram:
    low = min(good, default=0) if requirement.low is None else requirement.low
    high = max(low, max(good, default=0) if requirement.high is None else requirement.high)
    whole = not requirement.tensor.is_floating_point()
    width = high - low + whole or 1
    bins = int(min(_BINS, width)) if whole else _BINS
    counts = np.zeros(bins, np.int64)
    for values, used, wrong in _scan(requirement) if good else ():
        shares = (values[used & ~wrong & np.isfinite(values)] - float(low) + whole / 2) / width
        counts += np.bincount((shares * bins).astype(np.int64).clip(0, bins - 1), minlength=bins)
    return Histogram([low, high], counts.tolist(), [v for v, _ in bad], [n for _, n in bad])


def _example(requirement: Requirement, flat: int) -> Example:
    shape = requirement.tensor.shape
    position = [int(place) for place in np.unravel_index(flat, shape)] if shape else []
    origin, view = position[:-2], list[int | slice](position[:-2])
    limits = (_ROWS, _COLUMNS)[-len(shape) :]
    for place, size, most in zip(position[-2:], shape[-2:], limits, strict=False):
        origin.append(max(0, min(place - most // 2, size - most)))
        view.append(slice(origin[-1], origin[-1] + most))
    bad, only = (None if m is None else m[tuple(view)] for m in (requirement.bad, requirement.only))
    values, _, wrong = _judge(requirement, requirement.tensor[tuple(view)], bad, only)
    rows = [[number(value) for value in row] for row in np.atleast_2d(values).tolist()]
    window = Window(origin, rows, np.atleast_2d(wrong).tolist())
    return Example(position, number(requirement.tensor[tuple(position)].item()), window)


def as_array(value: Any) -> np.ndarray:
    """A field as 64-bit numbers. It is empty if the field has none, or too many to compare."""
    if is_a(value, Tensor):
        tensor = bare.plain(value)
        readable = has_values(tensor) and tensor.numel() <= MOST_VALUES
        return on_host(tensor) if readable else np.empty(0)
    array = bare.array(value) if is_a(value, np.ndarray) else np.asarray(value)
    if array.dtype.kind not in "biuf" or array.size > MOST_VALUES:
        return np.empty(0)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
