"""Compares values, to tie the bad tensor to a recorded batch and that batch to stored values."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ipycudaguard.compat import bare
from ipycudaguard.compat.batches import Batch, row_numbers
from ipycudaguard.diagnose.dataset.symptom import Cut, Field
from ipycudaguard.diagnose.values import as_array
from ipycudaguard.introspection import is_a

_MOST_OFFSETS = 256
# Fewer values than this agree too easily by chance.
ENOUGH_VALUES = 4


class Match(NamedTuple):
    """The bad tensor is the field plus `shift`. With `is_sure`, no other field could be meant."""

    batch: Batch
    field: Field
    shift: int
    is_sure: bool = True


def find(offender: np.ndarray, batches: Iterable[Batch]) -> Match | None:
    """None if no field equals the tensor, or if the fields of several datasets do."""
    found = [match for batch in batches for match in _matches(offender, batch)]
    # A field that equals the tensor as it is explains it better than one that must be changed.
    best = min(map(_changes, found), default=None)
    found = [match for match in found if _changes(match) == best]
    if len({id(match.batch.loader.dataset) for match in found}) != 1:
        return None
    # A language model's labels are a copy of its inputs. Other fields are equal only by chance.
    is_sure = _is_telling(offender) or all(
        (match.field.path, match.field.cut) == (found[0].field.path, found[0].field.cut)
        for match in found
    )
    return found[0]._replace(is_sure=is_sure)


def _changes(match: Match) -> tuple[bool, bool]:
    return match.shift != 0, match.field.cut is not None


def _matches(offender: np.ndarray, batch: Batch) -> Iterator[Match]:
    rows = None if batch.loader.is_stream else row_numbers(batch.indices)
    for path, value in batch.fields().items():
        # Most fields are ruled out by their shape, before an image batch is copied for nothing.
        if is_a(value, Tensor) and not [*_cuts(bare.plain(value).shape, offender.size)]:
            continue
        whole = np.atleast_1d(as_array(value))
        for cut in _cuts(whole.shape, offender.size):
            part = cut.of(whole) if cut else whole
            # A recurrent model takes its batch with the first two axes swapped.
            for turned in (part, part.swapaxes(0, 1)) if part.ndim > 1 else (part,):
                if (shift := shift_between(turned, offender)) is not None:
                    edited = batch.may_be_edited(path, value)
                    yield Match(batch, Field(path, whole, rows, cut, edited), shift)
                    break


def _cuts(shape: tuple[int, ...], size: int) -> Iterator[Cut | None]:
    """The ways to slice one axis of a field so that `size` values are left."""
    total = int(np.prod(shape))
    if total == size:
        yield None
    # A few values are found somewhere in any large field.
    for axis, length in enumerate(shape) if total > size >= ENOUGH_VALUES else ():
        width, rest = divmod(size * length, total)
        last = length - width
        for start in sorted({*range(min(last, _MOST_OFFSETS)), last}) if not rest else ():
            # Counted from the end, "all but the last token" suits rows of any length.
            from_end = width > 1 and last - start <= 1
            yield Cut(axis, slice(start, (start - last or None) if from_end else start + width))


def shift_between(source: np.ndarray, result: np.ndarray) -> int | None:
    """The constant that makes `result` of `source`, once it is cast and flattened, or None."""
    if source.size != result.size or not source.size:
        return None
    # Most candidates differ at once, so a few values are compared before all are.
    for count in (8, source.size):
        ours, theirs = source.flat[:count], result.flat[:count]
        if result.dtype.kind == "f":
            with np.errstate(over="ignore"):
                if not np.array_equal(ours.astype("f4"), theirs.astype("f4"), equal_nan=True):
                    return None
            continue
        with np.errstate(invalid="ignore"):
            gaps = theirs - ours.astype(np.int64)
        if (gaps != gaps[0]).any():
            return None
    if result.dtype.kind == "f" or not gaps[0]:
        return 0
    return int(gaps[0]) if _is_telling(result) else None


def _is_telling(array: np.ndarray) -> bool:
    """Any two runs that are constant, or that count up, differ by a constant."""
    steps = np.diff(array.ravel())
    return array.size >= ENOUGH_VALUES and bool((steps != steps[0]).any())


def is_padded(rows: np.ndarray, batch: np.ndarray) -> bool:
    """Whether the batch has just these rows' values in any order, and one more value as padding."""
    distinct, counts = np.unique(batch, return_counts=True)
    wanted, needed = np.unique(rows, return_counts=True)
    if not wanted.size or not np.isin(wanted, distinct).all():
        return False
    counts[np.searchsorted(distinct, wanted)] -= needed
    return bool(counts.min() >= 0 and np.count_nonzero(counts) <= 1)
