"""Private parts of IPython."""

import sys
import traceback
from contextlib import AbstractContextManager
from typing import Any

from ipycudaguard.compat.methods import wrapped_method


def adding_to_traceback(shell: Any, lines: list[str]) -> AbstractContextManager[None]:
    """Within the block, each traceback that the shell shows ends with these lines."""

    def show(usual: Any, kind: Any, error: Any, traceback: list[str]) -> Any:
        return usual(kind, error, [*traceback, *lines])

    return wrapped_method(shell, "_showtraceback", show)


def running_cells(shell: Any) -> list[int]:
    """The number of each cell on this thread's stack, innermost first.

    Versions of IPython count a cell at different times, and a subshell's cell counts meanwhile.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    runs = (f for f in frames if f.f_code.co_qualname == "InteractiveShell.run_cell_async")
    counts = (getattr(run.f_locals.get("result"), "execution_count", None) for run in runs)
    return [count or shell.execution_count for count in counts] or [shell.execution_count]
