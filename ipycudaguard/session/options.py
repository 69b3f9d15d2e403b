"""How to run one cell, and the error for a cell that cannot be run that way."""

from __future__ import annotations

from typing import NamedTuple

UNCHANGED = "Your variables are as they were before the cell."


class Options(NamedTuple):
    inline: bool = False
    checks: bool = True
    blocking: bool = True
    timeout: float | None = None
    lend: bool = False
    fork: bool = True
    memfd: bool = True


class GuardRefused(RuntimeError):
    """Something could not be done. The message says why, and what became of the variables."""

    def _render_traceback_(self) -> list[str]:
        return [f"cudaguard: {self}"]
