"""Failing cells, end to end: each is explained, changes nothing, and runs once it is mended."""

import math
import tomllib
from pathlib import Path

import pytest

CASES = tomllib.loads((Path(__file__).parents[1] / "diagnose" / "faults.toml").read_text())["case"]
FINGERPRINT = """
def _tensors():
    for name, value in sorted(globals().items()):
        held = value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]
        yield from (f"{name} {t.tolist()}" for t in held if torch.is_tensor(t) and name[0] != "_")
print(hash(tuple(_tensors())), torch.ones(1, device=device).item())
"""


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_fault_is_explained_and_survived(running, device, case):
    if case.get("cpu_only") and device != "cpu":
        pytest.skip("the case uses what the simulated GPU lacks")
    book, expect = running.get(device), case["expect"]
    book.ok(case["setup"])
    before = book.ok(FINGERPRINT).stdout
    failed = book.run(f"%%cudaguard\n{case['cell']}")
    assert failed.status == "error"
    assert book.ok(FINGERPRINT).stdout == before
    found = failed.report | (failed.report["offender"] or {})
    assert found["kind"] in expect["kind"]
    assert found["line"] - 1 in expect["line"]
    if "shape" in expect:
        assert found["shape"] in (expect["shape"], [math.prod(expect["shape"])])
    for key in expect.keys() & {"valid", "seen", "bad_count", "module"}:
        assert found[key] == pytest.approx(expect[key], abs=1e-4)
    book.ok(f"%%cudaguard\n{case['fixed']}")
