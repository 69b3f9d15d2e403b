"""Private parts of CPython and its standard library."""

import contextlib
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
