"""What newer Pythons have added to functions and classes crosses to the worker and back."""

import sys
import tomllib
from pathlib import Path

import pytest

import driver

CASES = tomllib.loads(Path(__file__).with_name("new_syntax.toml").read_text())


def case_or_skip(name):
    case = CASES[name]
    if sys.version_info < tuple(map(int, case["python"].split("."))):
        pytest.skip(f"it needs Python {case['python']}")
    return case["defines"], case["shows"]


def complaints(outcomes):
    return [line for outcome in outcomes for line in (*outcome.notes, outcome.error) if line]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("defined_in", ["kernel", "worker"])
def test_guarded_is_plain(running, name, defined_in):
    defines, shows = case_or_skip(name)
    before, cells = ([defines], []) if defined_in == "kernel" else ([], [defines])
    assert complaints(running.assert_same("cpu", before, [*cells, shows, shows], shows)) == []


@pytest.mark.parametrize("name", CASES)
def test_a_recovery_file_holds_it(running, name, tmp_path):
    defines, shows = case_or_skip(name)
    book = running.get("cpu")
    book.ok(defines)
    assert "Not saved" not in book.ok(f"%cudaguard recover {tmp_path}/saved").said
    expected = book.ok(shows).stdout
    book = running.get("cpu")
    assert "To make again" not in book.ok(f"%cudaguard restore {tmp_path}/saved").said
    assert book.ok(shows).stdout == expected


def test_a_module_of_the_users_with_a_constant_slice(book):
    book.ok("open('sliced.py', 'w').write('def cut(x): return x[1:], lambda: x[:2, ::3]')")
    book.ok("import sliced")
    cut = book.ok("%%cudaguard\nprint(sliced.cut('abc')[0])")
    assert (cut.stdout, cut.notes) == ("bc\n", [])


def test_loader_workers_from_a_fork_server_as_python_3_14_starts_them():
    with driver.kernel() as book:
        book.ok("""
            import multiprocessing, torch
            multiprocessing.set_start_method("forkserver", force=True)
            rows = torch.utils.data.TensorDataset(torch.arange(4))
            loader = torch.utils.data.DataLoader(rows, 2, num_workers=1)
        """)
        for _ in range(2):
            read = book.ok("%%cudaguard\nprint([batch.tolist() for (batch,) in loader])")
            assert (read.stdout, read.stderr) == ("[[0, 1], [2, 3]]\n", "")
