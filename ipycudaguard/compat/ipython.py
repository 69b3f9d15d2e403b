"""Private parts of IPython."""

import linecache
import sys
import traceback
from contextlib import AbstractContextManager
from typing import Any

from ipycudaguard.compat import probe
from ipycudaguard.compat.methods import wrapped_method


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


def adding_to_traceback(shell: Any, lines: list[str]) -> AbstractContextManager[None]:
    """Within the block, each traceback that the shell shows ends with these lines."""

    def show(usual: Any, kind: Any, error: Any, traceback: list[str]) -> Any:
        return usual(kind, error, [*traceback, *lines])

    return wrapped_method(shell, "_showtraceback", show)


def show_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    """Show a traceback that another shell has formatted."""
    try:
        shell._showtraceback(type(error), error, lines)
    except probe.CHANGED_API as problem:
        probe.give_up("showing a worker's tracebacks as errors", problem)
        print(*lines, sep="\n", file=sys.stderr)


def running_cells(shell: Any) -> list[int]:
    """The number of each cell on this thread's stack, innermost first.

    Versions of IPython count a cell at different times, and a subshell's cell counts meanwhile.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    runs = (f for f in frames if f.f_code.co_qualname == "InteractiveShell.run_cell_async")
    counts = (getattr(run.f_locals.get("result"), "execution_count", None) for run in runs)
    return [count or shell.execution_count for count in counts] or [shell.execution_count]
