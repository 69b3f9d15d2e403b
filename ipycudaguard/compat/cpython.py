"""Private parts of CPython and its standard library."""

import contextlib
import inspect
import sys
import threading
from types import FrameType
from typing import Any

from ipycudaguard.compat.probe import private


@private("showing the stacks of other threads", {})
def current_frames() -> dict[int, FrameType]:
    return sys._current_frames()


def thread_target(thread: threading.Thread) -> Any:
    """The function that a thread runs. `Thread.run` deletes it once it has returned."""
    return getattr(thread, "_target", None)


@private("`checks()` above `@contextmanager`", False)
def is_generator_context(value: object) -> bool:
    return isinstance(value, contextlib._GeneratorContextManagerBase)


def frame_locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a snapshot in the frame until the function returns.

    A tensor that the function deletes afterwards would stay in memory, so the snapshot is emptied.
    Python fills it again whenever anyone asks.
    """
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    # The frame, this function and the call hold it. Any further holder has it from `locals()`.
    is_private = type(snapshot) is dict and sys.getrefcount(snapshot) == 3
    if is_private and code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def unbind(frame: FrameType, names: list[str]) -> None:
    """Set some variables of a function that has ended to None."""
    import ctypes

    # A closure that is still in use may share a cell with the function.
    shared = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    frame.f_locals.update({name: None for name in names if name not in shared})
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
