"""What `python -m ipycudaguard` says of a script's fault."""

import json
import signal
import sys

import pytest

from children.programs import GUARD, python, write
from ipycudaguard.children import environment, inbox
from ipycudaguard.report import Report

START = """
import ctypes, os, sys, torch
table, ids = torch.ones(4, 3, device="{}"), torch.tensor([1, 7], device="{}")
"""


def run(folder, body, device=None, **options):
    place = "cuda" if device else "cpu"
    write(folder, "train.py", START.format(place, place) + body)
    done = python(folder, *GUARD, "--report", "r.json", "train.py", device=device, **options)
    saved = folder / "r.json"
    return done, Report.from_json(json.loads(saved.read_text())) if saved.exists() else None


def test_a_stopped_launch(tmp_path):
    body = "os.chdir('/')\nfor step in range(2):\n    table[ids * step]"
    done, report = run(tmp_path, body, "cuda")
    assert (done.returncode, report.kind, report.line, report.rank) == (1, "index", 5, None)
    assert (report.offender.seen, report.loop) == ([1, 7], {"step": "1"})
    assert done.stderr.count(report.headline) == 1 and "`train.py`, line 5" in done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "Assertion", "cell"))


def test_a_fault_does_not_quietly_end_a_loop_over_a_dataset(tmp_path):
    body = "class Rows:\n    def __getitem__(self, n): return table[ids[n : n + 1]]\nlist(Rows())"
    done, report = run(tmp_path, body, "cuda")
    assert (done.returncode, report.line) == (1, 4)


def test_an_assert_that_no_check_knows(tmp_path):
    done, report = run(tmp_path, "torch.ops.simcuda.lookup(table, ids).sum().item()", "simulated")
    assert (done.returncode, report.kind, report.line) == (1, "device", 3)
    assert [(a.function, a.count) for a in report.asserts] == [("lookup_kernel", 64)]
    assert "thread: [" not in done.stderr and "CUDA_LAUNCH_BLOCKING=1" in done.stderr


def test_an_assert_that_the_script_never_notices(tmp_path):
    done, report = run(tmp_path, "torch.ops.simcuda.lookup(table, ids)", "simulated")
    assert (done.returncode, report.kind, report.line) == (0, "device", None)


@pytest.mark.parametrize("kept", ["", "__import__('atexit').register([busy()].clear)\n"])
def test_an_assert_after_which_a_destructor_aborts(tmp_path, kept):
    """The tensor is freed as the error rises, or else as Python ends."""
    busy = "def busy(): (x := table + 1).record_stream(torch.cuda.Stream()); return x\n"
    launch = f"{'0' if kept else 'busy()'}, torch.ops.simcuda.lookup(table, ids)"
    done, report = run(
        tmp_path, busy + kept + launch, "simulated", env={"CUDA_LAUNCH_BLOCKING": "1"}
    )
    assert (done.returncode, report.kind) == (-signal.SIGABRT, "device")
    assert "`lookup_kernel` failed" in report.headline and done.stderr.count("cudaguard: ") == 1


def test_a_lack_of_memory(tmp_path):
    body = "kept = []\nwhile True: kept.append(torch.empty(50 << 20, device='cuda'))"
    done, report = run(tmp_path, body, "simulated", env={"SIMCUDA_MEMORY_MB": "1000"})
    assert (done.returncode, report.kind, report.memory.holders[0].name) == (1, "memory", "kept")


@pytest.mark.parametrize(
    "before", ["import torch", "pass", "import faulthandler; faulthandler.enable()"]
)
def test_a_crash(tmp_path, before):
    write(tmp_path, "a.py", f"{before}\nimport ctypes\nctypes.string_at(0)")
    done = python(tmp_path, *GUARD, "a.py")
    assert done.returncode == -signal.SIGSEGV
    assert done.stderr.count("may not use (SIGSEGV)") == 1 and "`a.py`, line 3" in done.stderr


def test_a_fault_that_the_script_handles_has_no_report(tmp_path):
    body = "try: table[ids]\nexcept IndexError: print('handled')\nraise KeyError('later')"
    done, report = run(tmp_path, body)
    assert (done.returncode, done.stdout, report) == (1, "handled\n", None)
    assert done.stderr.endswith("KeyError: 'later'\n") and "cudaguard" not in done.stderr


ENDINGS = {
    "a handler that exits": ("try: table[ids]\nexcept Exception: sys.exit(5)", 5),
    "the script's own hook": ("table[(setattr(sys, 'excepthook', print), ids)[1]]", 1),
    "a thread": ("__import__('threading').Thread(target=lambda: table[ids]).start()", 0),
    "a loader's worker": (
        "list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: table[ids],\n"
        "    multiprocessing_context='fork'))",
        1,
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_other_ways_to_end(tmp_path, name):
    body, status = ENDINGS[name]
    done, report = run(tmp_path, body)
    assert (done.returncode, report.line, report.offender.seen) == (status, 3, [1, 7])
    assert done.stderr.count("cudaguard: ") == 1


START_METHODS = """
import atexit, multiprocessing, torch

def work():
    if multiprocessing.get_start_method() != "spawn":
        atexit._clear()  # From Python 3.13 on, `multiprocessing` does this in each fork.
    torch.ones(4)[torch.tensor([1, 7])]

if __name__ == "__main__":
    multiprocessing.set_start_method({!r})
    multiprocessing.set_forkserver_preload(["torch"])
    (child := multiprocessing.Process(target=work)).start()
    child.join()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_is_checked_however_it_starts(tmp_path, method):
    write(tmp_path, "a.py", START_METHODS.format(method))
    said = python(tmp_path, *GUARD, "a.py").stderr
    assert said.count("cudaguard: Index 7 is out of range") == 1, said


def test_a_script_that_imports_our_package_before_torch(tmp_path):
    source = "from ipycudaguard import extend\nimport torch\ntorch.ones(2)[torch.tensor([2])]"
    write(tmp_path, "a.py", source)
    assert python(tmp_path, *GUARD, "a.py").stderr.strip().startswith("cudaguard: Index 2 is")


def test_checks_in_a_checkout_that_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "_ipycudaguard_autoload", raising=False)
    # The installed hook, if there is one, is hidden behind one that does nothing.
    write(tmp_path, "lib/_ipycudaguard_autoload.py", "def install(): pass")
    env = environment.for_inbox(str(tmp_path))
    env["PYTHONPATH"] += f":{tmp_path}/lib"
    python(tmp_path, "-c", "import os; os.abort()", env=env)
    assert [report.signal for _, report in inbox.Inbox(str(tmp_path)).take()] == ["SIGABRT"]
