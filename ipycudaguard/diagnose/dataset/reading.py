"""Fetches rows through the dataset's own code, for a scan, and notes the files that each opens."""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from ipycudaguard.compat import random_streams
from ipycudaguard.compat.batches import Loader, fields
from ipycudaguard.diagnose.dataset import matching
from ipycudaguard.diagnose.dataset.symptom import Field, Symptom
from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.diagnose.values import as_array
from ipycudaguard.installed import is_installed
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note

_ROWS_COMPARED, _MOST_FILES = 16, 8
_thread = threading.local()


class Reading(NamedTuple):
    """One row's values in the field that failed, or the error that it raised."""

    values: np.ndarray
    files: list[str]
    error: str | None = None


def size_of(loader: Loader) -> int | None:
    is_indexed = all(hasattr(type(loader.dataset), name) for name in ("__len__", "__getitem__"))
    return len(loader.dataset) if is_indexed and not loader.is_stream else None


def _row(dataset: Any, index: int) -> Any:
    row = (dataset.iloc if hasattr(type(dataset), "iloc") else dataset)[index]
    return row.to_dict() if hasattr(type(row), "iloc") else row


def _arrays(value: Any) -> dict[str, np.ndarray]:
    return {path: np.atleast_1d(as_array(part)) for path, part in fields(value)}


def _collated(loader: Loader, rows: list[Any]) -> dict[str, np.ndarray]:
    return _arrays(loader.collate(rows if loader.batched else rows[0]))


def calibrated(loader: Loader, symptom: Symptom, is_own: bool) -> Symptom:
    """Where the record cannot say how a row became the bad tensor, fetch the failed rows again."""
    field = symptom.field
    if field is None or (loader.collate is not None and not (field.edited and is_own)):
        return symptom
    if field.rows and is_own and loader.collate is not None:
        again = _collated(loader, [_row(loader.dataset, n) for n in field.rows]).get(field.path)
        if again is not None and again.size == field.values.size:
            gaps = field.values.ravel() - again.ravel()
            # Most values must agree, and not all, since the bad ones may have been fixed by now.
            if (gaps == (gap := np.median(gaps))).mean() > 0.5 and float(gap).is_integer():
                return replace(symptom, shift=symptom.shift + int(gap))
    elif field.rows and is_own and not field.cut:
        rows = [_arrays(_row(loader.dataset, n)) for n in field.rows]
        for path in rows[0]:
            joined = np.concatenate([row[path].ravel() for row in rows])
            if matching.is_padded(joined, field.values):
                return replace(symptom, field=replace(field, path=path))
    raise GuardRefused(note("scan-cannot-tell"))


def _tested(loader: Loader, row: Any, field: Field | None) -> np.ndarray:
    own = _arrays(row)
    if field is None:
        if len(own) != 1:
            raise GuardRefused(note("scan-which-field"))
        return next(iter(own.values())).ravel()
    whole = (own if loader.collate is None else _collated(loader, [row])).get(field.path)
    if whole is None:
        raise LookupError(f"it has no numbers at batch{field.path}, the field that failed")
    if field.cut and (field.cut.axis or not loader.batched):
        return field.used(whole).ravel()
    # If the collate function has only padded one of the row's fields, that field is what counts.
    parts = own.values() if loader.collate is not default_collate else ()
    unpadded = (p for p in parts if 1 < p.size < whole.size and matching.is_padded(p, whole))
    return next(unpadded, whole).ravel()


def read(loader: Loader, symptom: Symptom, start: int) -> Iterator[Reading]:
    """Each row from `start` on. A stream ends at its first error, which it may never get past."""
    _listen_for_files()
    size = size_of(loader)
    fetches: Iterator[Callable[[], Any]]
    if size is None:
        fetches = itertools.repeat(_from_its_beginning(loader.dataset).__next__)
    else:
        fetches = (functools.partial(_row, loader.dataset, n) for n in range(start, size))
    for fetch in fetches:
        _thread.opened = opened = list[str]()
        try:
            values, problem = _tested(loader, fetch(), symptom.field), None
        except (KeyboardInterrupt, GuardRefused):
            raise
        except BaseException as error:  # A row may call `sys.exit`.
            if size is None and isinstance(error, StopIteration):
                return
            values, problem = np.empty(0), summary(error)
        finally:
            _thread.opened = None
        yield Reading(values, opened, problem)


def _from_its_beginning(stream: Any) -> Iterator[Any]:
    """A stream that goes on from where it stood begins two passes with different rows."""
    passes = []
    states = random_streams.read()
    for _ in range(2):
        digest: list[Any] = []
        try:
            for row in itertools.islice(stream, _ROWS_COMPARED):
                digest.append([part.tobytes() for part in _arrays(row).values()])
        except (Exception, SystemExit) as error:
            digest.append(summary(error))
        passes.append(digest)
        random_streams.restore(states)
    if not passes[0] or passes[0] != passes[1]:
        raise GuardRefused(note("scan-cannot-restart"))
    yield from stream


@functools.cache
def _listen_for_files() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := getattr(_thread, "opened", None)) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & os.O_WRONLY:
                opened.append(os.fsdecode(path))

    sys.addaudithook(on_event)


def data_files(opened: list[str]) -> list[str]:
    """Without what an import or a library opened for itself."""
    own = (f for f in dict.fromkeys(opened) if not f.endswith((".py", ".pyc")))
    files = (f for f in own if not f.startswith(("/proc/", "/sys/", "/dev/")) or "/shm/" in f)
    return [file for file in files if not is_installed(file)][:_MOST_FILES]
