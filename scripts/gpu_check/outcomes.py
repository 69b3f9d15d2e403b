"""A plugin for pytest that writes down each outcome at once, so that a timeout loses none."""

import json
import os

import pytest

VARIABLE = "GPU_CHECK_OUTCOMES"


def _write(test: str, outcome: str, detail: str = "") -> None:
    with open(os.environ[VARIABLE], "a") as file:
        print(json.dumps([test.partition("::")[2], outcome, detail]), file=file)


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _write(item.nodeid, "collected")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.skipped and isinstance(report.longrepr, tuple):
        _write(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed or report.when == "call":
        _write(report.nodeid, report.outcome, report.longreprtext)
