"""Reads a function's variables without keeping their values alive, and lets go of them."""

import inspect
import sys
from types import FrameType
from typing import Any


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
