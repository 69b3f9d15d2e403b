"""Private parts of IPython."""

import sys
from typing import Any

from ipycudaguard.compat import probe


def cell_numbers(shell: Any) -> dict[str, int]:
    """The execution count of each cell, by the name of the file that it was compiled as."""
    try:
        numbers: dict[str, int] = shell.compile._filename_map
    except probe.CHANGED_API as error:
        probe.give_up("numbering cells and lines as the editor does", error)
        return {}
    return numbers


def show_traceback(shell: Any, error: BaseException, lines: list[str]) -> None:
    """Show a traceback that another shell has formatted."""
    try:
        shell._showtraceback(type(error), error, lines)
    except probe.CHANGED_API as problem:
        probe.give_up("showing a worker's tracebacks as errors", problem)
        print(*lines, sep="\n", file=sys.stderr)
