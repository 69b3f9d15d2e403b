"""The exceptions that end a cell."""

from ipycudaguard.report.model import Report


class GuardError(Exception):
    """A fault that ipycudaguard stopped or survived. `report` says what happened."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.headline


class GuardRefused(RuntimeError):
    """Something could not be done. The message says why, and what became of the variables."""

    def _render_traceback_(self) -> list[str]:
        return [f"cudaguard: {self}"]
