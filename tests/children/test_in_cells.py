"""The notebook shows the report of a fault in a process that a cell has started."""

import pytest

import driver
from children.programs import ENVIRONMENT, RANKS, RANKS_LINE, free_port, torchrun, write
from ipycudaguard.report import MIME_TYPE

START = "import torch\ntable, ids = torch.ones(4, 3).cuda(), torch.tensor([1, 7]).cuda()\n"
SCRIPTS = {
    "index": START + "table[ids]",
    "device": START + "torch.ops.simcuda.lookup(table, ids)",
    "crash": "import ctypes\n\nctypes.string_at(0)",
}


@pytest.fixture(scope="module")
def book():
    """Its kernel never uses CUDA itself, so that its forks can."""
    with driver.kernel("cuda", simulated_only=True, **ENVIRONMENT) as book:
        for kind, source in SCRIPTS.items():
            write(book.home, f"{kind}.py", source)
        write(book.home, "ranks.py", RANKS + "if __name__ == '__main__': train('cuda')")
        book.ok("import os, subprocess, torch, ranks")
        yield book


def only_report(outcome):
    reports = [data[MIME_TYPE] for data in outcome.displays if MIME_TYPE in data]
    assert len(reports) == 1, outcome.stdout + outcome.stderr + outcome.traceback
    return reports[0]


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        ("%%cudaguard\n!python", "index"),
        ("%%cudaguard\n!python", "device"),
        ("%%cudaguard\n!python -m ipycudaguard", "crash"),
        ("%%cudaguard --inline\n!python", "crash"),
    ],
)
def test_a_shell_command(book, start, kind):
    done = book.ok(f"{start} {kind}.py\nwent_on = True")
    report = only_report(done)
    assert (report["kind"], report["line"], report["state"]) == (kind, 3, "elsewhere")
    assert f"`{kind}.py`, line 3" in done.said and done.notes == []
    assert [a["count"] for a in report["asserts"]] == [64] * (kind == "device")
    assert book.value("globals().pop('went_on')")
    assert book.value("[name for name in os.environ if 'INBOX' in name]") == []


def test_no_checks_leaves_a_script_alone(book):
    done = book.ok("%%cudaguard --no-checks\n!python index.py")
    assert done.report is None and "in a child process that was not checked" in done.stderr


def test_torchrun_in_a_guarded_cell(book):
    report = only_report(book.ok(f"%%cudaguard\n!python {' '.join(torchrun())} ranks.py"))
    assert (report["rank"], report["line"]) == (1, RANKS_LINE)


def test_spawn_in_a_guarded_cell_fails_it(book):
    launch = f"torch.multiprocessing.spawn(ranks.spawned, ({free_port()!r}, device), nprocs=2)"
    failed = book.run(f"%%cudaguard\nbefore = 1\n{launch}")
    report = only_report(failed)
    assert (report["rank"], report["line"], report["state"]) == (1, 3, "rolled_back")
    assert (report["module"], report["loop"]) == ("table", {"step": "1"})
    assert failed.error == f"GuardError: {report['headline']}"
    assert f"ranks.py` it is line {RANKS_LINE}" in failed.said


@pytest.mark.parametrize("magic", ["", "%%cudaguard\n"])
def test_notebook_launcher(book, magic):
    book.ok(RANKS + "from accelerate import notebook_launcher")
    options = f"num_processes=2, master_addr='127.0.0.1', use_port={free_port()!r}"
    failed = book.run(f"{magic}notebook_launcher(train, (device,), {options})")
    report = only_report(failed)
    assert (failed.status, report["rank"], report["line"]) == ("error", 1, 1 + bool(magic))
    assert report["offender"]["seen"] == [1, 7] and "Rank 1 · " in failed.said
    assert book.value("__import__('ipycudaguard').last_report().rank") == 1


def test_the_report_corrects_a_launcher_that_blames_the_waiting_rank(book):
    book.ok(RANKS + "import time\nfrom accelerate import notebook_launcher")
    book.ok("""
        def slow_to_exit():
            try: train(device)
            finally: time.sleep(60 * int(os.environ["RANK"]))
    """)
    options = f"num_processes=2, master_addr='127.0.0.1', use_port={free_port()!r}"
    failed = book.run(f"notebook_launcher(slow_to_exit, {options})")
    assert only_report(failed)["rank"] == 1 and "The launcher blames rank 0" in failed.said
