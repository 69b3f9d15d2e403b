"""The first guarded cell: a worker that is ready in time, a wait that shows, and one that ends."""

import json
import sys
import time

import pytest

import driver

GUARD = "%%cudaguard\n"
IN_A_NOTEBOOK = {"cellId": "a"}
LIBRARIES = {
    "asks": "import torch\ncuda = torch.cuda; torch.__config__.show()\n"
    "CARD = cuda.is_available(), cuda.get_device_capability(), cuda.get_device_name()",
    "touches": "import torch\nONE = torch.ones(1, device='cuda').item()",
    "threads": "import threading\nt = threading.Timer(999, int); t.daemon = True; t.start()",
    "wraps": "try:\n    import touches\nexcept BaseException:\n    touches = None",
    "big.__init__": "",
    "big.clean": "",
    "big.optional": "import wraps, threads",
}


def install(book, **libraries):
    folder = book.home / "site-packages"
    for name, source in libraries.items():
        (file := folder / f"{name.replace('.', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    book.ok(f"import sys; sys.path.append({str(folder)!r})")


def status(book):
    return next(
        row for row in book.ok("%cudaguard").stdout.splitlines() if row.startswith("Worker")
    )


def await_standby(book):
    deadline = time.monotonic() + driver.CELL_SECONDS
    while "standing by" not in status(book):
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_only_the_harmful_imports_are_left_out_and_are_remembered():
    # The module notes which process has imported it.
    marked = {
        name: f"{source}\nimport os; _pid = os.getpid()" for name, source in LIBRARIES.items()
    }
    # An import's writes reach the disk again only in a cache.
    marked["touches"] = "open('.cache/tried', 'a').write('x')\n" + marked["touches"]
    names = "asks, touches, threads, wraps, big, big.clean, big.optional"
    where = f"import {names}\nprint([m.__name__ for m in ({names}) if m._pid == os.getpid()])"
    with driver.kernel("cuda", simulated_only=True) as book:
        (book.home / ".cache").mkdir()
        for tries in (1, 0):
            install(book, **{} if not tries else marked)
            book.ok(f"import os, torch, {names}\nopen('.cache/tried', 'w').close()")
            outcome = book.ok(f"{GUARD}{where}\nprint(asks.CARD, wraps.touches.ONE)")
            own, seen = outcome.stdout.splitlines()
            assert own == str(["touches", "threads", "wraps", "big.optional"])
            assert seen == book.ok("print(asks.CARD, wraps.touches.ONE)").stdout.strip()
            # The worker imports it once. Only the first kernel's template tries it too.
            assert len((book.home / ".cache/tried").read_text()) == 1 + tries
            if tries:
                book.restart()
        (file,) = book.home.glob("cudaguard/imports-*.json")
        assert json.loads(file.read_text())["wraps"][0] == "touches"


def test_an_import_that_kills_the_template_is_left_to_the_worker():
    with driver.kernel() as book:
        source = "import os\nif os.path.exists('once'): os.system('rm once'); os.abort()\nN = 3"
        install(book, fragile=source)
        book.ok("import fragile, torch\nopen('once', 'w').close()")
        assert book.ok(f"{GUARD}fragile.N").result == "3"
        assert not (book.home / "once").exists() and not list(book.home.glob("cudaguard/*"))


def test_a_worker_stands_by_once_a_cell_has_used_one(book):
    assert book.run(f"{GUARD}import os; os.abort()").report
    await_standby(book)
    waiting = {process.pid for process in book.family()}
    assert book.worker_pid() in waiting


def test_a_start_that_hangs_ends_in_an_error_that_names_the_import():
    with driver.kernel() as book:
        install(book, sleepy="import os, time\nwhile os.path.exists('hold'): time.sleep(0.05)")
        book.ok(
            "import sleepy, torch\nopen('hold', 'w').close()\n%config CudaGuard.start_timeout = 3"
        )
        deadline = time.monotonic() + driver.CELL_SECONDS
        while (
            "importing sleepy"
            not in (outcome := book.run(f"{GUARD}x = 1", metadata=IN_A_NOTEBOOK)).error
        ):
            assert "did not run" in outcome.error and time.monotonic() < deadline
        # That run's line may have appeared while the template was still at torch.
        outcome = book.run(f"{GUARD}x = 1", metadata=IN_A_NOTEBOOK)
        assert (
            "start_timeout" in outcome.error
            and "starting the worker: importing sleepy" in outcome.said
        )
        assert "importing sleepy" in status(book)
        (book.home / "hold").unlink()
        book.ok("%config CudaGuard.start_timeout = 0")
        assert book.ok(f"{GUARD}x = 1; x").result == "1"


@pytest.fixture
def slow_book(book):
    book.ok("%%cudaguard\npass")
    book.ok("""
        import copyreg, time
        class Slow: pass
        copyreg.pickle(Slow, lambda slow: (time.sleep, (2.8,)))
        slow = Slow()
    """)
    return book


def outputs(outcome):
    """What a notebook holds after these messages."""
    held = []
    for kind, content in outcome.messages:
        if kind == "clear_output":
            held.clear()
        elif kind == "update_display_data":
            (shown,) = (c for c in held if c.get("transient") == content["transient"])
            shown["data"] = content["data"]
        elif kind in ("display_data", "stream"):
            held.append(dict(content))
    return [content.get("text", content.get("data")) for content in held]


def test_progress_is_one_line_that_leaves_nothing(slow_book):
    outcome = slow_book.ok(f"{GUARD}slow; print(1)", metadata=IN_A_NOTEBOOK)
    assert outcome.said.startswith("[cudaguard] loading the variables in the worker (")
    assert len(outcome.displays) == 1 and outputs(outcome) == ["1\n"]


def test_progress_never_clears_the_users_output(slow_book):
    cell = "print(0); get_ipython().run_cell_magic('cudaguard', '', 'slow; print(1)')"
    assert outputs(slow_book.ok(cell, metadata=IN_A_NOTEBOOK)) == ["0\n", {}, "1\n"]


def test_progress_in_a_console_and_in_a_batch_run(slow_book):
    typed = slow_book.collect(slow_book.send(f"{GUARD}slow;", stdin=True)).stderr.split("\r")
    assert "loading the variables" in typed[1] and typed[-2].isspace() and typed[-1] == ""
    assert outputs(slow_book.ok(f"{GUARD}slow;")) == []


def test_the_worker_takes_nothing_from_the_environment_that_jupyter_was_started_in(tmp_path):
    packages = tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    (packages / "torch").mkdir(parents=True)
    (packages / "torch" / "__init__.py").write_text("raise SystemExit('the wrong torch')")
    (tmp_path / "bin").mkdir()
    with driver.kernel(VIRTUAL_ENV=str(tmp_path)) as book:
        where = "import torch; torch.__file__"
        assert book.ok(f"%%cudaguard\n{where}").result == book.ok(where).result
