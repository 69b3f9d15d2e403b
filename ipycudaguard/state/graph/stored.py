"""Builds the variables of a recovery file, each whole or not at all."""

import contextlib
import functools
import importlib.util
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ipycudaguard.introspection import package
from ipycudaguard.state.graph.kinds import NAMED, Record
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload, no_collection, references
from ipycudaguard.state.graph.reducers.code import CODE
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.state.graph.transfer import unpack

_OTHER_PYTHON = "it holds code that another version of Python compiled"


def spread(records: dict[int, Record], reasons: dict[int, str]) -> dict[int, str]:
    """Whatever holds a lost object is lost too, for the first of the reasons that reaches it."""
    parents = defaultdict(list)
    for index, record in records.items():
        for child in _children(record):
            parents[child].append(index)
    reasons = dict(reasons)
    for start in list(reasons):
        pending = [start]
        while pending:
            fresh = [parent for parent in parents[pending.pop()] if parent not in reasons]
            reasons |= dict.fromkeys(fresh, reasons[start])
            pending += fresh
    return reasons


def load(
    table: ObjectTable, payload: Payload, blob_file: BlobFile, facts: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The variables that could be built, and the reason for each of the others."""
    sys.path += [entry for entry in facts["path"] if entry not in sys.path]
    if facts["python"] != importlib.util.MAGIC_NUMBER:
        table.makers |= {CODE.name: _foreign_code, NAMED.name: _foreign_name}
    with _importing_from(facts.get("folders", [])), no_collection():
        values, _ = unpack(table, payload, blob_file)
        for name in facts.get("imports", []):
            with contextlib.suppress(Exception):  # Its package has failed too, which is reported.
                importlib.import_module(name)
    reasons = spread(payload.records, table.failures)
    failed = {
        name: _why_not_built(reasons[at[0]])
        for name, at in zip(payload.labels, payload.values, strict=True)
        if type(at) is tuple and at[0] in reasons
    }
    return {n: v for n, v in zip(payload.labels, values, strict=True) if n not in failed}, failed


def disarm_others(table: ObjectTable, payload: Payload, used: Collection[str]) -> None:
    """A copy that is left out must not run its finalizer, which might delete a folder in use."""
    finalizers = {i: value for i, value in table.objects.items() if type(value) is weakref.finalize}
    roots = [at for name, at in zip(payload.labels, payload.values, strict=True) if name in used]
    for index in finalizers.keys() - reached(payload.records, references(roots)):
        finalizers[index].detach()


def reached(records: dict[int, Record], roots: Iterable[int]) -> set[int]:
    pending, seen = list(roots), set()
    while pending:
        if (index := pending.pop()) in records and index not in seen:
            seen.add(index)
            pending += _children(records[index])
    return seen


def _children(record: Record) -> Iterable[int]:
    return (*references(record[1]), *references(record[2]))


@contextlib.contextmanager
def _importing_from(folders: list[str]) -> Iterator[None]:
    """A module may have come from a directory that the notebook had left again."""
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def _foreign_code(*args: Any) -> Any:
    raise ValueError(_OTHER_PYTHON)


def _foreign_name(type_name: str, module: str, *path: str) -> Any:
    """The standard library keeps its public names, but moves the things that they stand for."""
    try:
        return NAMED.make(type_name, module, *path)
    except (ImportError, AttributeError, LookupError):
        if package(module) not in sys.stdlib_module_names:
            raise
        # In Python 3.13 alone, `Path` is from `pathlib._local`.
        found = functools.reduce(getattr, path, importlib.import_module(module.partition("._")[0]))
        if type(found).__name__ != type_name:
            raise
        return found


def _why_not_built(reason: str) -> str:
    return _OTHER_PYTHON if _OTHER_PYTHON in reason else f"could not be rebuilt ({reason})"
