"""The exception that carries a report."""

from __future__ import annotations

from ipycudaguard.report.model import Report


class GuardError(Exception):
    """A fault that ipycudaguard stopped or survived. `report` says what happened."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.headline
