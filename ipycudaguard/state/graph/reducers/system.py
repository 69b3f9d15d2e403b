"""Standard-library objects that pickle refuses, and those that are tied to their process."""

import ast
import contextlib
import contextvars
import io
import itertools
import multiprocessing.process
import os
import re
import socket
import struct
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from ipycudaguard.compat import python_for_worker
from ipycudaguard.introspection import is_a
from ipycudaguard.state.containers import Inline, layout
from ipycudaguard.state.graph.kinds import Description, Kind, Unmovable
from ipycudaguard.state.graph.lost import LOST, Lost
from ipycudaguard.state.graph.reducers.objects import by_hooks, called, plain, write_attributes
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces

# A thread, a descriptor or the front end keeps the instances of these where they are.
TIED_TO_PROCESS = frozenset(
    """IPython.core.magic.Magics _asyncio.Future asyncio.events.AbstractEventLoop
    comm.base_comm.BaseComm concurrent.futures._base.Executor ctypes.CDLL
    ipykernel.kernelbase.Kernel ipywidgets.widgets.widget.Widget
    multiprocessing.connection._ConnectionBase multiprocessing.pool.Pool
    multiprocessing.process.BaseProcess socket.socket torch.library.Library
    torch.utils.data.dataloader._BaseDataLoaderIter""".split()
)

# A copy is born free: whoever holds the original is not there to release it.
LOCK, REENTRANT = Kind("lock", threading.Lock), Kind("reentrant lock", threading.RLock)
reduces(type(threading.Lock()))(lambda lock, encoder: Description(LOCK))
reduces(type(threading.RLock()))(lambda lock, encoder: Description(REENTRANT))
reduces(Lost)(lambda lost, encoder: Description(LOST, (lost._what, True, lost._token)))  # noqa: SLF001
reduces(struct.Struct)(lambda packer, encoder: called(struct.Struct, packer.format))


def stay(value: object, encoder: EncoderView) -> Description:
    raise Unmovable


def _is_running(value: Any) -> bool:
    if is_a(value, threading.Thread):
        return bool(value.is_alive())
    if is_a(value, subprocess.Popen):
        return value.returncode is None
    if is_a(value, multiprocessing.process.BaseProcess):
        return value in multiprocessing.active_children()
    if is_a(value, threading.Condition):
        return python_for_worker.has_waiters(value)
    return is_a(value, socket.socket) and value.fileno() >= 0


def drives_something(parts: Iterable[Any]) -> bool:
    """Whether a thread, a process or a peer is waiting on the object that has these attributes."""
    firsts = (next(iter(p)) if type(p) in (list, set, deque) and p else p for p in parts)
    return any(map(_is_running, firsts))


@reduces(threading.Thread, subprocess.Popen)
def _worker_of_its_own(value: Any, encoder: EncoderView) -> Description:
    if _is_running(value) or is_a(value, threading.Thread):
        raise Unmovable(quiet=not _is_running(value))
    return plain(type(value))(value, encoder)


@reduces(Future)
def _future(future: Future[Any], encoder: EncoderView) -> Description:
    if not future.done():
        raise Unmovable
    return plain(type(future))(future, encoder)


def _make_variable(name: str, default: list[Any]) -> contextvars.ContextVar[Any]:
    if default:
        return contextvars.ContextVar(name, default=default[0])
    return contextvars.ContextVar(name)


def _fill_variable(variable: contextvars.ContextVar[Any], value: list[Any]) -> None:
    if value:
        variable.set(value[0])


VARIABLE = Kind("context variable", _make_variable, _fill_variable)


@reduces(contextvars.ContextVar)
def _variable(variable: contextvars.ContextVar[Any], encoder: EncoderView) -> Description:
    default, context = Inline(), contextvars.copy_context()
    with contextlib.suppress(LookupError):
        default.append(contextvars.Context().run(variable.get))
    value = Inline([context[variable]] if variable in context else [])
    return Description(VARIABLE, (variable.name, default), (value,))


class _Gone:
    """The target of a weak reference that is already dead."""


def _make_reference(target: object, callback: Any, cls: type) -> Any:
    if target is None:
        return weakref.ref.__new__(cls, _Gone())
    return weakref.ref.__new__(cls, target, callback)


REFERENCE = Kind("weak reference", _make_reference, write_attributes, loose=2)
WEAK_PROXY = Kind("weak proxy", lambda to: weakref.proxy(_Gone() if to is None else to), loose=1)


@reduces(weakref.ref)
def _reference(reference: Any, encoder: EncoderView) -> Description:
    cls = type(reference)
    args = (weakref.ref.__call__(reference), reference.__callback__, cls)
    return Description(REFERENCE, args, layout(cls).read(reference))


@reduces(weakref.ProxyType, weakref.CallableProxyType)
def _weak_proxy(proxy: Any, encoder: EncoderView) -> Description:
    try:
        return Description(WEAK_PROXY, (proxy.__getattribute__.__self__,))
    except ReferenceError:
        return Description(WEAK_PROXY, (None,))


def _fill_finalizer(finalizer: Any, duty: list[Any] | None) -> None:
    finalizer.detach()
    if duty:
        target, function, args, kwargs, at_exit = duty
        finalizer.__init__(target, function, *args, **kwargs)
        finalizer.atexit = at_exit


FINALIZER = Kind("finalizer", lambda: object.__new__(weakref.finalize), _fill_finalizer)


@reduces(weakref.finalize)
def _finalizer(finalizer: Any, encoder: EncoderView) -> Description:
    duty = finalizer.peek()
    return Description(FINALIZER, (), (duty and Inline((*duty, finalizer.atexit)),))


def _make_match(pattern: re.Pattern[Any], text: Any, limits: list[int], how: str) -> Any:
    return getattr(pattern, how)(text, *limits)


MATCH = Kind("match", _make_match)


@reduces(re.Match)
def _match(match: re.Match[Any], encoder: EncoderView) -> Description:
    for start in (match.pos, match.start()):
        for how in ("search", "fullmatch"):
            args = (match.re, match.string, Inline((start, match.endpos)), how)
            if (again := _make_match(*args)) and again.regs == match.regs:
                return Description(MATCH, args)
    raise Unmovable


def _make_iterator(sequence: Any, reverse: bool) -> Any:
    return reversed(sequence) if reverse else iter(sequence)


def _fill_iterator(iterator: Any, position: int | None) -> None:
    if position is None:
        deque(iterator, maxlen=0)
    else:
        iterator.__setstate__(position)


ITERATOR = Kind("iterator", _make_iterator, _fill_iterator, loose=2)


@reduces(type(iter([])), type(iter(())), type(reversed([])))
def _sequence_iterator(iterator: Any, encoder: EncoderView) -> Description:
    # Its own hook forgets the sequence once it is spent, which would make it another object.
    maker, (sequence,), *position = iterator.__reduce__()
    return Description(ITERATOR, (sequence, maker is reversed), position or (None,))


@reduces(itertools.count)
def _count(counter: Any, encoder: EncoderView) -> Description:
    if encoder.table.stays:  # A copy could not move the original on.
        raise Unmovable
    # Python 3.14 cannot pickle it. Only its `repr` shows where it stands: `count(5, 2)`.
    with contextlib.suppress(SyntaxError, ValueError):
        if type(counter) is itertools.count:
            return called(itertools.count, *ast.literal_eval(f"[{repr(counter)[6:-1]}]"))
    return by_hooks(counter, encoder)


def _make_file(name: Any, mode: str, text: list[Any], buffered: bool, at: int | None) -> Any:
    path = os.devnull if at is None else name
    keep = ~(os.O_TRUNC | os.O_EXCL | os.O_CREAT)
    encoding, errors, line_buffered = text or (None, None, False)
    buffering = 1 if line_buffered else -1 if buffered else 0
    opener = lambda target, flags: os.open(target, flags & keep)  # noqa: E731
    file: Any = open(path, mode, buffering, encoding, errors, opener=opener)  # noqa: SIM115
    if at is None:
        getattr(getattr(file, "buffer", file), "raw", file).name = name
        file.close()
    else:
        file.seek(at)
    return file


FILE = Kind("file", _make_file)


@reduces("_io._IOBase")
def _file(file: Any, encoder: EncoderView) -> Description:
    try:
        closed = file.closed
    except ValueError:  # detached from its buffer
        raise Unmovable(quiet=True) from None
    if is_a(file, (io.StringIO, io.BytesIO)) and not closed:
        return by_hooks(file, encoder)
    raw = getattr(getattr(file, "buffer", file), "raw", file)
    if type(raw) is not io.FileIO or type(file).__module__ != "_io":
        raise Unmovable(quiet=closed)
    text = Inline()
    if is_a(file, io.TextIOWrapper):
        text += file.encoding, file.errors, file.line_buffering
    mode = getattr(file, "mode", raw.mode.replace("b", ""))
    if closed:
        return Description(FILE, (raw.name, mode, text, file is not raw, None))
    # The kernel keeps its open files. One that the worker opened is opened again.
    with contextlib.suppress(OSError, TypeError):
        stays = encoder.table.stays
        same = not stays and os.path.samestat(os.stat(raw.name), os.stat(raw.fileno()))
        if same and not isinstance(raw.name, int):
            file.flush()
            return Description(FILE, (raw.name, mode, text, file is not raw, file.tell()))
    raise Unmovable
