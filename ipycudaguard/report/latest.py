"""The latest report in this process, for `ipycudaguard.last_report()`."""

from ipycudaguard.report.model import Report

_held: list[Report] = []


def put(report: Report) -> None:
    _held[:] = [report]


def get() -> Report | None:
    return _held[0] if _held else None
