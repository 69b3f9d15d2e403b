"""A guarded cell feels like a notebook's."""

import pytest


def test_output_is_live(book, tmp_path):
    flag = tmp_path / "seen"
    sent = book.send(f"""
        %%cudaguard
        import os, time
        print("waiting")
        while not os.path.exists({str(flag)!r}): time.sleep(0.01)
    """)
    book.collect(sent, until="waiting")
    flag.touch()
    assert book.collect(sent).status == "ok"


def test_output_is_in_order(book):
    outcome = book.ok("""
        %%cudaguard
        import os, sys
        for n in range(20):
            print("a", end=""); os.write(1, b"b"); print("c", end="", file=sys.stderr); display(n)
    """)
    shown = [
        c["text"] if kind == "stream" else "d"
        for kind, c in outcome.messages
        if kind == "display_data" or (kind == "stream" and "cudaguard" not in c["text"])
    ]
    assert "".join(shown) == "abcd" * 20


def test_input_and_getpass(book):
    outcome = book.ok(
        "%%cudaguard\nimport getpass\npair = input('name? '), getpass.getpass()", answers=["é", "s"]
    )
    asked = [(c["prompt"], c["password"]) for c in outcome.contents("input_request")]
    assert asked == [("name? ", False), ("Password: ", True)]
    assert book.value("pair") == ("é", "s")


def test_breakpoint_works_or_says_why_not(book):
    cell = "%%cudaguard\nsecret = 41\nbreakpoint()\nafter = True"
    assert "42" in book.ok(cell, answers=["p secret + 1", "c"]).stdout
    assert book.value("after")
    assert "does not support input" in book.run(cell).error


def test_tracebacks_show_the_users_lines_only(book):
    book.ok("import torch\ndef helper(x):\n    return x.index_select(3, torch.tensor([0]))")
    failed = book.run("%%cudaguard\nfirst = 1\nhelper(torch.ones(2))")
    assert "----> 3 helper(torch.ones(2))" in failed.traceback
    assert "x.index_select(3" in failed.traceback
    assert "ipycudaguard" not in failed.traceback
    assert "run_cell_magic" not in failed.traceback


def test_debug_sees_the_failed_frame(book):
    book.run("%%cudaguard\ndef f(n):\n    secret = n * 2\n    raise ValueError\nf(21)")
    assert "42" in book.ok("%debug", answers=["p secret", "q"]).stdout


def test_a_fault_under_a_stacked_magic_fails_the_cell(book):
    book.ok("import torch")
    failed = book.run("%%cudaguard\n%%capture\nx = 1\ntorch.ones(2)[torch.tensor([5])]")
    assert failed.report["kind"] == "index"
    assert not book.value("'x' in globals()")


def test_the_kernels_own_magics_reach_it(book):
    book.ok(
        "get_ipython().register_magic_function(lambda line: print(line.upper()), 'line', 'loud')"
    )
    assert book.ok("%%cudaguard\nword = 'hi'\n%loud {word}").stdout == "HI\n"
    assert "own cell" in book.run("%%cudaguard\n%cudaguard keep").stderr


@pytest.mark.parametrize(
    ("cell", "stdout"),
    [
        ("import os\nos.write(1, b'a\\xff\\xfeb\\n');", "a\ufffd\ufffdb\n"),
        (
            "import os, time\nfor b in 'é€'.encode(): os.write(1, bytes([b])); time.sleep(0.02)",
            "é€",
        ),
        ("import ctypes\nctypes.CDLL(None).printf(b'from C');", "from C"),
        ("print('/usr/lib', end='')", "/usr/lib"),
    ],
)
def test_any_bytes_arrive(book, cell, stdout):
    assert book.ok(f"%%cudaguard\n{cell}").stdout == stdout


def test_a_line_that_only_looks_like_an_assert_is_not_swallowed(book):
    line = "a.cu:1: f: block: [0,0,0], thread: [0,0,0] Assertion `x < n` failed."
    outcome = book.ok(f"%%cudaguard\nprint({line!r})")
    assert "x < n" in outcome.stdout + outcome.stderr


def test_a_tensor_in_display_data_does_as_in_a_plain_cell(running):
    cell = "display({'application/json': {'ids': torch.arange(2)}}, raw=True)"
    plain, guarded = running.both("cpu", ["import torch"], [cell], "print(1)")
    assert (guarded[0].displays, guarded[0].error) == (plain[0].displays, plain[0].error)
    assert guarded[0].displays or guarded[0].error
