"""Survive and explain CUDA device-side asserts and native crashes in notebooks."""

from __future__ import annotations

import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from IPython.core.interactiveshell import InteractiveShell

    from ipycudaguard.diagnose.guard import checking
    from ipycudaguard.report import GuardError, Report

__all__ = ["GuardError", "checks", "last_report"]


def checks() -> checking:
    """Check launches in this process, as a context manager or a decorator.

    A bad index or probability raises `GuardError` before the kernel is launched.
    """
    from ipycudaguard.diagnose.guard import checking
    from ipycudaguard.diagnose.scope import Scope

    return checking(Scope(sys._getframe(1).f_globals, None))


def last_report() -> Report | None:
    """The report of the latest fault in this process, or None."""
    from ipycudaguard.report import latest

    return latest.get()


def load_ipython_extension(shell: InteractiveShell) -> None:
    from ipycudaguard.magic import load

    load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from ipycudaguard.magic import unload

    unload(shell)


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name != "GuardError":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ipycudaguard.report import GuardError

        return GuardError

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `checks` would replace the function of that name.
        if not (name == "checks" and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
