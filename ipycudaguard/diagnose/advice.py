"""Asks hint functions for their advice, so that one that raises cannot hide the others."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ipycudaguard.log import log
from ipycudaguard.report import Hint, Report
from ipycudaguard.report.messages import note


def ask(hints: Iterable[Callable[..., Hint | None]], report: Report, *args: Any) -> Iterator[Hint]:
    """What each function of `hints` makes of `args`. One that fails leaves a note on `report`."""
    for function in hints:
        name = getattr(function, "__name__", type(function).__name__)
        try:
            found = function(*args)
            if not isinstance(found, Hint | None):
                raise TypeError(f"a hint returns a Hint or None, not {type(found).__name__}")
        except Exception as error:  # The user's objects can raise anything.
            log.warning("The hint %s failed.", name, exc_info=error)
            report.notes.append(note("hint-failed", name=name, error=type(error).__name__))
        else:
            if found:
                yield found
