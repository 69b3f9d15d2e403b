"""Flags, defaults, modes, the manual and the status."""

import subprocess
import sys

import psutil
import pytest

import driver

TABLE = """import torch
table, ids = torch.nn.Embedding(4, 2).to(device), torch.tensor([1, 7]).to(device)"""
PID = "print(__import__('os').getpid())"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nope", "--nope"),
        ("--timeout", "--timeout"),
        ("--timeout soon", "'soon' is not a positive number"),
        ("--timeout -1", "'-1' is not a positive number"),
        ("--timeout nan", "'nan' is not a positive number"),
        ("--inline --lend", "--inline has no worker"),
        ("--inline --timeout 3", "--inline has no worker"),
        ("'--lend", "quotation"),
        ("replay", "replay"),
    ],
)
def test_a_bad_flag_runs_nothing(book, flags, cause):
    refused = book.run(f"%%cudaguard {flags}\nran = True")
    assert refused.status == "error"
    assert "UsageError" in refused.stderr
    assert cause in refused.stderr
    assert not book.value("'ran' in globals()")


@pytest.mark.parametrize(
    "header",
    [
        "%%cudaguard --timeout=30s  # half a minute\n",
        "%%cudaguard \u2014timeout\xa030\n",
        "%%cudaguard --timeout $limit\r\n",
        "%%cudaguard\t\n\n\n",
        "%%time\n%%cudaguard\n",
    ],
)
def test_flags_as_people_type_and_paste_them(book, header):
    book.ok(f"limit = 30\n{TABLE}")
    report = book.run(f"{header}x = 1\ntable(ids)").report
    assert (report["kind"], report["line"]) == ("index", header.count("\n") + 2)


def test_a_bad_command_is_a_usage_error(book):
    for line in ("nonsense", "on --wroker", "replay --cpu --trace", "replay --skip x"):
        assert "UsageError" in book.run(f"%cudaguard {line}").stderr


def test_a_syntax_error_has_the_editors_line(book):
    failed = book.run("%%cudaguard\nx = 1\ny = (")
    # From Python 3.13 on, IPython 7 shows the name of a subclass of SyntaxError.
    assert failed.error.partition(":")[0] == book.run("y = (").error.partition(":")[0]
    assert "line 3" in failed.traceback
    assert "ipycudaguard" not in failed.traceback


def test_the_manual_names_every_flag(book):
    manual = book.value("get_ipython().object_inspect_text('%%cudaguard', 0)")
    for flag in ("--inline", "--no-checks", "--no-blocking", "--timeout", "--lend"):
        assert flag in manual


@pytest.mark.parametrize("magic", ["%%cudaguard --inline\n", "%%time\n%%cudaguard --inline\n"])
def test_inline_reports_and_keeps(best_book, magic):
    best_book.ok(TABLE)
    # The %%time of older IPython shows an error and then passes, whatever the cell.
    status = best_book.run("%%time\n1 / 0").status if "%%time" in magic else "error"
    failed = best_book.run(f"{magic}done = 1\ntable(ids)")
    assert (failed.status, failed.report["state"]) == (status, "kept")
    assert failed.report["offender"]["seen"] == [1, 7]
    assert best_book.value("done, table(ids % 4).isfinite().all().item()") == (1, True)


def test_inline_cells_await_and_show_results(book):
    assert book.ok("%%cudaguard --inline\nimport asyncio\nawait asyncio.sleep(0, 5)").result == "5"
    assert book.ok("%%cudaguard --inline\n6;").result is None
    failed = book.run("%%cudaguard --inline\n1 / 0")
    assert "ipycudaguard" not in failed.traceback


def test_on_and_off(book):
    book.ok(f"{TABLE}\n%cudaguard on")
    assert int(book.ok(PID).stdout) == book.pid
    assert book.run("\n# a comment\ntable(ids)").report["line"] == 2
    book.ok("%cudaguard on --worker")
    assert int(book.ok(PID).stdout) != book.pid
    assert book.run("lost = 1\ntable(ids)").report["state"] == "rolled_back"
    assert int(book.ok(f"%%cudaguard --inline\n{PID}").stdout) == book.pid
    assert "in the worker" in book.ok("%cudaguard").stdout
    book.ok("%cudaguard off")
    assert book.run("table(ids)").error == "IndexError: index out of range in self"
    assert book.value("In[-2], 'lost' in globals()") == ("table(ids)", False)


def test_checks_nest_inside_a_guarded_cell(book):
    book.ok(TABLE)
    caught = book.ok("""
        %%cudaguard
        import ipycudaguard
        try:
            with ipycudaguard.checks():
                table(ids)
        except ipycudaguard.GuardError as error:
            print(error.report.offender.seen, ipycudaguard.last_report() is error.report)
    """)
    assert caught.stdout == "[1, 7] True\n"


def test_defaults_are_traits(book):
    book.ok("%config CudaGuard.timeout = 0.3")
    try:
        assert book.run("%%cudaguard\nwhile True: pass").report["kind"] == "timeout"
    finally:
        book.ok("%config CudaGuard.timeout = None")


def test_launches_block_from_birth_unless_asked_not_to(gpu_book):
    gpu_book.ok(TABLE)
    cell = "rows = table(ids)\nrows = rows + 1\nrows.cpu()"
    assert gpu_book.run(f"%%cudaguard --no-checks\n{cell}").report["line"] == 2
    assert gpu_book.run(f"%%cudaguard --no-checks --no-blocking\n{cell}").report["line"] > 2
    assert not gpu_book.value("'CUDA_LAUNCH_BLOCKING' in __import__('os').environ")


def test_status_says_what_moved(gpu_book):
    gpu_book.ok("import torch\nbig = torch.zeros(500_000, device=device)\nsame = torch.ones(1000)")
    gpu_book.ok("%%cudaguard\nbig += same.sum().item()")
    status = gpu_book.ok("%cudaguard").stdout
    rows = {line.split()[0]: line.split()[1:] for line in status.splitlines()}
    assert rows["GPU"][0] == "healthy:"
    assert rows["Worker"][0] == "warm"
    assert rows["big"] == ["2.0", "MB", "2.0", "MB"]
    assert rows["same"] == ["4.0", "kB", "-"]


def test_unloading_leaves_nothing():
    with driver.kernel() as book:
        book.ok("%%cudaguard\nx = 1")
        family = book.family()
        book.ok("%unload_ext ipycudaguard")
        assert not psutil.wait_procs(family, 30)[1]
        assert "not found" in book.run("%%cudaguard\nx = 2").stderr
        book.ok("%load_ext ipycudaguard")
        assert book.ok("%%cudaguard\nx + 1").result == "2"


def test_terminal_ipython_gets_text(tmp_path):
    cells = [
        "%load_ext ipycudaguard",
        "device = 'cpu'",
        TABLE,
        "%%cudaguard\nprint('live')\ntable(ids)",
    ]
    script = f"for cell in {cells!r}: get_ipython().run_cell(cell, store_history=True)"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", script]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    assert shown.index("live") < shown.index("Index 7 is out of range for `table`")
