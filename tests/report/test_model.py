"""The report is a stored format: version-1.json is never edited, and must always load."""

import dataclasses
import json
from pathlib import Path

import pytest

from ipycudaguard.report import Report, model

STORED = json.loads(Path(__file__).with_name("version-1.json").read_text(encoding="utf-8"))


def holds(now, then):
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_a_stored_report_loads_with_nothing_lost():
    report = Report.from_json(STORED)
    assert holds(report.to_json(), STORED)
    assert report.offender.examples[0].window.bad == [[False, True, False]]
    assert report.trace[0].frame.line == 2 and report.replay.verdict == "reproduced"


def test_unknown_fields_are_ignored_and_missing_ones_default():
    report = Report.from_json({"version": 1, "kind": "crash", "headline": "x", "later": [1]})
    assert report == Report("crash", "x")


def test_another_version_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        Report.from_json(STORED | {"version": 2})


def test_every_field_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    records = [record for record in vars(model).values() if dataclasses.is_dataclass(record)]
    names = {field.name for record in records for field in dataclasses.fields(record)}
    assert len(names) > 40 and not [name for name in names if f"`{name}`" not in page]
