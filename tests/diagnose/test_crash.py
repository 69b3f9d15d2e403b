"""Real crashes of real processes, explained from their remains."""

import json
import platform
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diagnose import forks
from diagnose.cells import CASES, Cell, prepared
from ipycudaguard.diagnose.crash import explain_death, explain_timeout
from ipycudaguard.diagnose.device_log import DeviceLog
from ipycudaguard.diagnose.scope import Scope

NAME = "<cell é>"
PROGRAM = """
import os
from diagnose.cells import Cell, prepared
from ipycudaguard.diagnose.crash import record_crashes
record_crashes(os.open({dump!r}, os.O_WRONLY | os.O_CREAT))
Cell({cell!r}, prepared({setup!r}, "cpu"), {name!r}).run()
"""
LIBC = "import ctypes, os, signal, threading, time; libc = ctypes.CDLL(None)\n"
has_native_frames = pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"),
    reason="native frames need x86-64 and glibc",
)


@pytest.fixture
def remains(tmp_path):
    def run(cell, setup):
        dump, log = tmp_path / "dump", DeviceLog()
        done = forks.run(PROGRAM.format(dump=str(dump), cell=cell, setup=setup, name=NAME), "cpu")
        log.feed(done.stderr, "stderr")
        return done.returncode, dump.read_text(errors="replace"), log

    return run


@pytest.fixture
def death(remains):
    def explain(cell, setup=LIBC, namespace=None):
        return explain_death(*remains(cell, setup), Cell(cell, namespace or {}, NAME).scope)

    return explain


@pytest.mark.parametrize("case", [c for c in CASES if "origin" not in c], ids=lambda c: c["id"])
def test_the_fault_cases_that_crash(case, death):
    namespace = prepared(case["setup"]) if case["hint"] == "read-only" else {}
    report = death(case["cell"], case["setup"], namespace)
    if namespace:
        namespace["backing"].close()
    assert report.kind == "crash" and report.line - 1 in case["expect"]["line"]
    assert [hint.name for hint in report.hints] == [case["hint"]]
    assert report.signal == ("SIGSEGV" if namespace else "SIGABRT")
    assert bool(report.message) != bool(namespace)


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL"])
def test_the_process_dies_of_its_own_signal(name, death):
    report = death(f"def inner():\n    signal.raise_signal(signal.{name})\ninner()")
    assert report.signal == name and name in report.headline and not report.hints
    assert [(frame.function, frame.line) for frame in report.stack] == [
        ("<module>", 4),
        ("inner", 3),
    ]
    assert report.source[-1].text.endswith(f"{name})")


@has_native_frames
def test_native_frames_start_at_the_crash_and_are_demangled(death):
    setup = LIBC + "cxx = ctypes.CDLL('libstdc++.so.6')"
    report = death("cxx._ZSt20__throw_length_errorPKc(b'too long')", setup)
    assert report.headline == "Native code aborted the process (SIGABRT): too long"
    assert "abort in libc.so.6" in report.native_stack[:3]
    assert any("std::__throw_length_error(char const*)" in line for line in report.native_stack)
    assert report.native_stack.count("the Python interpreter") <= 2


@has_native_frames
def test_a_crash_on_a_native_thread_while_the_gil_is_held(death):
    cell = """
        held, thread = ctypes.PyDLL(None), ctypes.c_ulong()
        held.pthread_create(ctypes.byref(thread), None, libc.atoi, None); held.sleep(60)
    """
    report = death(cell)
    assert (report.signal, report.line) == ("SIGSEGV", 3)
    assert "libc.so.6" in report.native_stack[0]


def test_threads_that_crash_together_still_leave_the_line(death):
    cell = """
        gomp = ctypes.CDLL("libgomp.so.1")
        gomp.GOMP_parallel(libc.abort, None, 8, 0)
    """
    report = death(cell)
    assert (report.signal, report.line) == ("SIGABRT", 3)


def test_a_crash_on_a_python_thread_gives_the_line_that_waits(death):
    setup = LIBC + "def work():\n    time.sleep(0.2)\n    libc.abort()"
    report = death("(thread := threading.Thread(target=work)).start()\nthread.join()", setup)
    assert report.line == 3 and report.stack[-1].function == "work"


def test_an_overflow_of_the_native_stack(death):
    cell = """
        deep = ()
        for _ in range(10**6): deep = (deep,)
        hash(deep)
    """
    report = death(cell)
    assert (report.signal, report.line) == ("SIGSEGV", 4)


def test_a_death_without_evidence_is_not_guessed_at(death):
    killed = death("os.kill(os.getpid(), signal.SIGKILL)")
    assert killed.headline == "The process was killed by SIGKILL" and killed.line is None
    assert death("os._exit(3)").headline == "The process exited with status 3"
    starved = explain_death(-signal.SIGKILL, "", DeviceLog(), Scope({}, NAME), out_of_memory=True)
    assert "ran out of memory" in starved.headline


def test_a_dump_on_request_shows_where_the_cell_stands(remains):
    cell = "x = 1\nsignal.raise_signal(signal.SIGUSR1)\nos._exit(7)"
    returncode, dump, _ = remains(cell, LIBC)
    report = explain_timeout("Too slow", dump, Cell(cell, {}, NAME).scope)
    assert (returncode, report.kind, report.line) == (7, "timeout", 3)


BANNER = "Fatal Python error: Aborted\n\nCurrent thread 0x1 (most recent call first):\n"
PIECES = [
    BANNER,
    f'  File "{NAME}", line 2 in f\n',
    "/a.so(_Zx+0x1)[0x2]\n",
    '  File "\\U000',
    "\\x00",
]
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@seeded
@given(st.lists(st.one_of(st.sampled_from(PIECES), st.text(max_size=9))), st.integers(-70, 255))
def test_no_dump_breaks_the_parser(parts, returncode):
    report = explain_death(returncode, "".join(parts), DeviceLog(), Scope({}, NAME))
    assert report.headline and (report.signal is None) == (returncode >= 0)
    json.dumps(report.to_json(), allow_nan=False)


@seeded
@given(
    st.lists(
        st.tuples(st.from_regex(r"[a-zé名]{1,9}", fullmatch=True), st.integers(1, 10**6)),
        min_size=1,
        max_size=20,
    )
)
def test_any_stack_is_read_back(stack):
    lines = "".join(f'  File "{NAME}", line {line} in {name}\n' for name, line in reversed(stack))
    dump = (BANNER + lines).encode("ascii", "backslashreplace").decode()
    report = explain_death(-signal.SIGABRT, dump, DeviceLog(), Scope({}, NAME))
    assert [(frame.function, frame.line) for frame in report.stack] == stack
    assert report.line == stack[-1][1]
