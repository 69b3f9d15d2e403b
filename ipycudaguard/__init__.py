"""Survive and explain CUDA device-side asserts and native crashes in notebooks."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from IPython.core.interactiveshell import InteractiveShell

    from ipycudaguard.diagnose.checking import checking
    from ipycudaguard.report import GuardError, Report

__all__ = ["GuardError", "checks", "last_report"]


def checks(nan: bool = False) -> checking:
    """Check launches in this process, as a context manager or a decorator.

    A bad index or probability raises `GuardError` before the kernel is launched. With `nan`, so
    does the first loss or gradient that is not finite, before the optimizer's step.
    """
    from ipycudaguard.diagnose.checking import checking
    from ipycudaguard.diagnose.scope import Scope

    scope = Scope(sys._getframe(1).f_globals, None)
    if not nan:
        return checking(scope)
    from ipycudaguard.diagnose.nan.watch import watching

    return checking(scope, also=watching)


def last_report() -> Report | None:
    """The report of the latest fault in this process, or None."""
    from ipycudaguard.report import latest

    return latest.get()


def load_ipython_extension(shell: InteractiveShell) -> None:
    from ipycudaguard.notebook.magic import load
    from ipycudaguard.views.front_end import say_if_button_is_missing

    load(shell)
    say_if_button_is_missing(getattr(shell, "kernel", None))


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from ipycudaguard.notebook.magic import unload

    unload(shell)


def __getattr__(name: str) -> Any:
    """Every kernel imports this package, so the rest of it is loaded only when it is asked for."""
    if name != "GuardError":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ipycudaguard.report import GuardError

    return GuardError
