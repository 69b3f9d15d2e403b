"""`python -m ipycudaguard` with the real driver's stderr, and its errors as a process exits."""

import json

import pytest

from children.programs import GUARD, python, write

FAULTS = {
    "index": "table[ids].sum().item()",
    # PyTorch does not count a write through `.data`, so the check passes what it remembers.
    "device": "table[good]; good.data.add_(9); table[good].sum().item()",
    "memory": "torch.empty(1 << 42, device='cuda')",
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_scripts_fault(tmp_path, kind):
    start = "table, ids = torch.ones(4).cuda(), torch.tensor([1, 7]).cuda(); good = ids % 4"
    write(tmp_path, "train.py", f"import torch\n{start}\n{FAULTS[kind]}")
    done = python(tmp_path, *GUARD, "--report", "r.json", "train.py", device="cuda")
    assert done.returncode == 1 and "thread: [" not in done.stderr, done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["kind"], report["line"], bool(report["asserts"])) == (kind, 3, kind == "device")
