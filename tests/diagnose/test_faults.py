"""Each failing cell that a check can stop: its numbers, names, hint and origin."""

import math

import pytest

from diagnose.cells import CASES, DEVICE, Cell, fault, prepared
from ipycudaguard.diagnose.checking import checking

STOPPED = [c for c in CASES if "origin" in c and (DEVICE == "cpu" or not c.get("cpu_only"))]
each_case = pytest.mark.parametrize("case", STOPPED, ids=lambda case: case["id"])


@each_case
def test_the_report_is_right_and_the_fix_runs(case):
    namespace = prepared(case["setup"])
    report, expect = fault(case["cell"], namespace), dict(case["expect"])
    assert report.kind in expect.pop("kind")
    assert report.line - 1 in expect.pop("line")
    assert report.module == expect.pop("module", None)
    if shape := expect.pop("shape", None):
        assert report.offender.shape in (shape, [math.prod(shape)])
    for field, wanted in expect.items():
        assert getattr(report.offender, field) == pytest.approx(wanted, abs=1e-4)
    assert (report.offender and report.offender.name) == case.get("name")
    assert [hint.name for hint in report.hints] == ([case["hint"]] if "hint" in case else [])
    assert report.device.startswith(DEVICE)

    fixed = Cell(case["fixed"], prepared(case["setup"]))
    with checking(fixed.scope):
        fixed.run()


@each_case
def test_a_trace_names_the_origin(case):
    report = fault(case["cell"], case["setup"], traced=True)
    assert report.trace[0].text.startswith(case["origin"])
    assert not [hint for hint in report.hints if "--trace" in (hint.fix or "")]
    assert report.line - 1 in case["expect"]["line"]
    assert [hint.name for hint in report.hints] == ([case["hint"]] if "hint" in case else [])
