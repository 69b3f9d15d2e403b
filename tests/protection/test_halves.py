"""The half that every kernel runs needs nothing of the worker's half, and nothing of POSIX."""

import importlib.util
import json
import subprocess
import sys

import pytest

import driver

ON_REQUEST = {"guard", "process", "protocol", "proxy", "script", "session", "state", "worker"}
LOADED = """{
    name: len(open(module.__file__, encoding="utf-8").readlines())
    for name, module in list(sys.modules.items())
    if name.startswith("ipycudaguard")
}"""
# torch and IPython are imported first, since they choose their own code by the real system.
AS_ON_WINDOWS = """
import ctypes, importlib, json, os, pathlib, signal, sys, types
import ipywidgets, psutil, torch, torch._inductor.custom_graph_pass
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
shell = InteractiveShell.instance()

for name in "fcntl resource pwd grp termios pty".split():
    sys.modules[name] = None
for name in "fork register_at_fork getuid getpgid killpg pread pwrite O_PATH WNOHANG".split():
    vars(os).pop(name, None)
for name in "SIGBUS SIGKILL SIGALRM SIGUSR1 SIGUSR2 SIGHUP SIGQUIT".split():
    delattr(signal, name)
def no_library(*args, **kwargs):
    raise OSError("no such library")
ctypes.CDLL = ctypes.PyDLL = no_library
sys.platform = "win32"

import ipycudaguard
root = pathlib.Path(ipycudaguard.__file__).parent
for file in root.rglob("[!_]*.py"):
    parts = file.relative_to(root).with_suffix("").parts
    if parts[0] not in ON_REQUEST and "site" not in parts:
        importlib.import_module(".".join(["ipycudaguard", *parts]))

def run(cell):
    with capture_output() as output:
        shell.run_cell(cell, store_history=True)
    return output.stdout + output.stderr
print(json.dumps([run(cell) for cell in json.loads(sys.argv[1])]))
"""
TRAIN = """
import torch
train = torch.utils.data.TensorDataset(torch.tensor([1, 2, 10, 3, 11]))
table = torch.nn.Embedding(10, 4)
"""
LOOP = "for (ids,) in torch.utils.data.DataLoader(train, 3): table(ids.to(table.weight.device))"


@pytest.fixture(scope="module")
def loaded():
    """The lines of each module that is loaded by a report, by one with rows, and by commands."""
    with driver.kernel("cuda") as book:
        book.ok(f"import sys{TRAIN}table.cuda();")
        assert book.collect(book.send("table(torch.tensor([10]).cuda())", stdin=True)).report
        by_report = book.value(LOADED)
        assert book.collect(book.send(LOOP, stdin=True)).report["dataset"]
        with_rows = book.value(LOADED)
        book.run("torch.empty(10**13, device=device)")
        for cell in ("%cudaguard", "%cudaguard memory", "%cudaguard free", "%cudaguard stop"):
            book.ok(cell)
        book.run(f"%%cudaguard --inline\n{LOOP}")
        book.ok("%cudaguard scan")
        return by_report, with_rows, book.value(LOADED)


def test_reports_and_their_commands_load_none_of_the_other_half(loaded):
    assert ON_REQUEST.isdisjoint(f"{name}.".split(".")[1] for name in loaded[-1])


def test_the_lines_that_a_plain_cells_report_loads(loaded):
    by_report, with_rows, _ = loaded
    assert "ipycudaguard.views.widget" in by_report and sum(by_report.values()) <= 11_000
    assert sum(with_rows.values()) <= 12_100


def test_all_of_it_works_without_posix(tmp_path):
    cells = ["%load_ext ipycudaguard", TRAIN, f"%%cudaguard --inline\n{LOOP}", "%cudaguard scan"]
    cells += ["%cudaguard", "%%cudaguard\n1", "%cudaguard replay", "%cudaguard on --worker"]
    program = f"ON_REQUEST = {ON_REQUEST}{AS_ON_WINDOWS}"
    done = subprocess.run(
        [sys.executable, "-c", program, json.dumps(cells)], capture_output=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr.decode()
    _, _, report, scanned, status, *refused = json.loads(done.stdout)
    assert "`train[2]` is 10" in report and "2 of 5 rows" in scanned and "Protection" in status
    assert all("WSL" in text and "--inline" in text for text in refused)


@pytest.mark.skipif(not importlib.util.find_spec("_ipycudaguard_autoload"), reason="not installed")
def test_the_first_magic_says_why_the_extension_did_not_load(tmp_path):
    (tmp_path / "ipycudaguard.py").write_text("raise OSError('a damaged install')")
    with driver.bare_kernel([sys.executable], PYTHONPATH=str(tmp_path)) as book:
        for cell in ("%cudaguard", "%%cudaguard\nran = True"):
            assert "a damaged install" in book.run(cell).stderr
        assert not book.value("'ran' in globals()")
