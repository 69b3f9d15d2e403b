"""Faults by phase. After each, the variables are wholly old or wholly new, and nothing leaks."""

import pytest

import gpu
from session.traps import CELL, NEW, OLD, STATE, footprint, rigged, verdict

DEATHS = ("os._exit", "segfault", "abort", "SIGKILL", "hang")
RAISED = ("exception", "SystemExit", "memory")
DEVICE = ("assert", "address")
# What can go wrong in the kernel's own phases: a fatal signal there is the kernel's death.
TABLE = [
    ("pack", "exception", NEW),
    *(("pack", name, OLD) for name in (*RAISED[1:], "disk", "interrupt", "hang")),
    ("unpack", "exception", NEW),
    *(("unpack", name, OLD) for name in (*DEATHS, *DEVICE, "SystemExit", "memory", "interrupt")),
    *(("run", name, NEW) for name in ("exception", "SystemExit", "memory", "interrupt")),
    *(("run", name, OLD) for name in (*DEATHS, *DEVICE, "disk")),
    *(("pack the result", name, NEW) for name in ("exception", "interrupt")),
    *(
        ("pack the result", name, OLD)
        for name in (*DEATHS, *DEVICE, "SystemExit", "memory", "disk")
    ),
    *(("merge", name, NEW) for name in ("exception", "interrupt")),
    *(("merge", name, OLD) for name in ("SystemExit", "memory", "hang")),
    *(("update", name, NEW) for name in (*RAISED, "interrupt", "hang")),
]
# Between lending and refilling, the kernel's tensors are empty.
LENT = [
    row
    for row in TABLE
    if row[1] in ("SIGKILL", "assert", "interrupt", "memory") or row[:2] == ("pack", "disk")
]
# Each of these methods of a storage springs a fault in the kernel, a given number of times.
STEPS = {"lend": "resize_", "make room": "resize_", "refill": "copy_"}
LENDING = """
def booby(method):
    def trapped(storage, given, *args, **kwargs):
        global times
        if os.getpid() == KERNEL and storage.is_cuda and times:
            if step == "refill" or (given == 0) == (step == "lend"):
                times -= 1
                fault(name)
                torch.cuda.synchronize()
        return method(storage, given, *args, **kwargs)
    return trapped
"""


@pytest.fixture(scope="module")
def rig():
    with rigged() as book:
        yield book


@pytest.mark.parametrize(
    ("phase", "name", "expected", "flags"),
    [*((*row, "") for row in TABLE), *((*row, "--lend") for row in LENT)],
)
def test_wholly_old_or_wholly_new(rig, phase, name, expected, flags):
    if flags or name in DEVICE:
        gpu.require(simulated_only=True)
    rig.ok(f"armed = {(phase, name)!r}\n{STATE}")
    before = footprint(rig)
    outcome = rig.run(f"%%cudaguard {flags}\n{CELL}")
    rig.ok("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert verdict(rig) == expected
    # What cannot be packed stays behind a proxy, which is exact. All else must be said.
    assert outcome.status == "error" or outcome.notes or (phase, name) == ("pack", "exception")
    if phase == "update" and name != "interrupt":
        assert "The change to `old` could not be applied" in outcome.stderr
    assert "ipycudaguard/" not in outcome.traceback
    assert rig.ok("%%cudaguard\nweights.sum().item() >= 0").result == "True"
    rig.ok("del weights")  # which lets go of any shelved work
    assert footprint(rig) == before


# The first round leaves the new state in a snapshot. The second one's snapshot meets the trap.
TWO_ROUNDS = """
optimizer = torch.optim.SGD([torch.zeros(1)])
for turn in range(3):
    if turn == 2: os.abort()
    weights += 1; host += 1; log.append(1); fresh = 1
    if turn == 1: made = [[[Trap(armed)]]]
    optimizer.step()
"""


@pytest.mark.parametrize("name", [*DEATHS, *DEVICE, "SystemExit", "memory", "disk"])
def test_a_fault_in_a_snapshot_leaves_the_one_before_whole(rig, name):
    if name in DEVICE:
        gpu.require(simulated_only=True)
    rig.ok(f"armed = {('pack the result', name)!r}\n{STATE}")
    before = footprint(rig)
    outcome = rig.run(f"%%cudaguard --save-every 0.000001\n{TWO_ROUNDS}")
    assert "first 1 step" in outcome.said and verdict(rig) == OLD
    rig.ok("%cudaguard keep")
    assert verdict(rig) == NEW
    assert footprint(rig) == before


@pytest.mark.parametrize("name", [*DEATHS, "SystemExit", "memory", "disk"])
def test_a_second_fault_after_a_device_assert_keeps_the_first_report(rig, name):
    gpu.require(simulated_only=True)
    rig.ok(f"armed = {('pack the result', name)!r}\n{STATE}")
    before = footprint(rig)
    outcome = rig.run(f"%%cudaguard\n{CELL}\nfault('assert')")
    assert (outcome.report["kind"], verdict(rig)) == ("device", OLD)
    assert rig.run("%cudaguard keep").error and footprint(rig) == before


def lend_with_a_fault(book, step, name, times):
    method = f"torch.UntypedStorage.{STEPS[step]}"
    book.ok(f"step, name, times = {step, name, times}\n{LENDING}")
    book.ok(f"usual = {method}\n{method} = booby(usual)")
    try:
        return book.run(f"%%cudaguard --lend\n{CELL}")
    finally:
        book.ok(f"{method} = usual")


@pytest.mark.parametrize(
    ("step", "name", "times", "expected", "place"),
    [
        *(("lend", name, 1, OLD, "cuda") for name in (*RAISED, "interrupt")),
        *((step, name, 1, NEW, "cuda") for step in STEPS if step != "lend" for name in RAISED),
        ("refill", "interrupt", 1, NEW, "cuda"),
        *((step, "memory", 99, OLD, "cpu") for step in STEPS if step != "lend"),
    ],
)
def test_lending_and_refilling(rig, step, name, times, expected, place):
    gpu.require(simulated_only=True)
    rig.ok(f"armed = ('', '')\n{STATE}")
    before = footprint(rig)
    outcome = lend_with_a_fault(rig, step, name, times)
    assert rig.value("times") < times
    assert (verdict(rig), rig.value("weights.device.type")) == (expected, place)
    assert (outcome.status == "ok") == (expected == NEW and name != "interrupt")
    assert ("`weights` are now on the CPU" in outcome.stderr) == (place == "cpu")
    assert "ipycudaguard/" not in outcome.traceback
    assert rig.ok("%%cudaguard\nweights.sum().item() >= 0").result == "True"
    assert footprint(rig) == before


def test_lent_values_outlive_the_kernels_context():
    gpu.require(simulated_only=True)
    with rigged() as book:
        book.ok(f"armed = ('', '')\n{STATE}")
        outcome = lend_with_a_fault(book, "refill", "assert", 1)
        assert "`weights` are now on the CPU" in outcome.stderr
        assert verdict(book) == OLD
        assert "context is dead" in book.run("%%cudaguard\npass").error


def test_the_results_of_an_abandoned_merge_can_be_kept(rig):
    rig.ok(f"armed = ('merge', 'hang')\n{STATE}")
    assert "`%cudaguard keep` tries again" in rig.run(f"%%cudaguard\n{CELL}").error
    rig.ok("usual, fault = fault, lambda name: None")
    rig.ok("%cudaguard keep")
    rig.ok("fault = usual")
    assert verdict(rig) == NEW
