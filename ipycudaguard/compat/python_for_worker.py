"""Private parts of CPython and IPython that only a worker, and copying objects to it, need."""

import abc
import ctypes
import functools
import linecache
import marshal
import subprocess
import sys
from types import CodeType
from typing import Any

from ipycudaguard.compat import probe
from ipycudaguard.compat.probe import private

_ABCS = "copying the notebook's abstract classes exactly"
_THREADS = "noticing what the notebook's threads use"


@private("passing Python's own flags to the worker", ())
def interpreter_flags() -> tuple[str, ...]:
    return tuple(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


@private(_THREADS, False)
def has_waiters(condition: Any) -> bool:
    return bool(condition._waiters)


@private(_ABCS, None)
def initialise_abc(cls: type) -> None:
    abc._abc_init(cls)  # type: ignore[attr-defined]


@private(_ABCS, ())
def virtual_subclasses(cls: type) -> tuple[type, ...]:
    registered = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return tuple(filter(None, (reference() for reference in registered)))


def code_bytes(code: CodeType) -> bytes:
    """The same bytes for the same code in any process, which only marshal's version 2 gives."""
    return marshal.dumps(_without_slices(code), 2)


def _without_slices(constant: Any) -> Any:
    """Python 3.14 has slices among its constants, and marshal's version 2 has no form for them."""
    if type(constant) is CodeType:
        return constant.replace(co_consts=_without_slices(constant.co_consts))
    if type(constant) is slice:
        return "slice", constant.start, constant.stop, constant.step
    return tuple(map(_without_slices, constant)) if type(constant) is tuple else constant


def dict_version(mapping: dict[Any, Any]) -> ctypes.c_uint64:
    """A live view of the counter of PEP 509. It is valid only for as long as the dict lives."""
    after_length = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return ctypes.c_uint64.from_address(id(mapping) + after_length)


@functools.cache
def dicts_have_versions() -> bool:
    """Whether `dict_version` moves at each kind of write, and at no read, in this interpreter."""
    if probe.switched_off("dict-versions") or sys.version_info >= (3, 14):
        return False
    sample = {"a": 0}
    counter = dict_version(sample)
    seen = [counter.value]
    for write in (lambda: sample.update(a=1), lambda: sample.update(b=1), sample.popitem):
        write()
        seen.append(counter.value)
    works = len(set(seen)) == len(seen) and sample["a"] == 1 and counter.value == seen[-1]
    if not works:
        probe.give_up("the quick search for changed modules", "its self-test failed")
    return works


def cell_numbers(shell: Any) -> dict[str, int]:
    """The execution count of each cell, by the name of the file that it was compiled as."""
    if not hasattr(shell.compile, "format_code_name"):  # IPython 7's tracebacks name no cells.
        return {}
    try:
        numbers: dict[str, int] = shell.compile._filename_map
    except probe.CHANGED_API as error:
        probe.give_up("naming cells in a worker's tracebacks", error)
        return {}
    return numbers


def source_in_memory(filename: str) -> str | None:
    """The source of a cell, or of other code that has no file to read it from."""
    entry: Any = linecache.cache.get(filename, ())
    # Such an entry has no modification time, except in IPython 7, which keeps its own list.
    entry = getattr(linecache, "_ipython_cache", {}).get(filename) or (
        entry if len(entry) == 4 and entry[1] is None else None
    )
    return "".join(entry[2]) if entry else None


def show_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    """Show a traceback that another shell has formatted."""
    try:
        shell._showtraceback(type(error), error, lines)
    except probe.CHANGED_API as problem:
        probe.give_up("showing a worker's tracebacks as errors", problem)
        print(*lines, sep="\n", file=sys.stderr)
