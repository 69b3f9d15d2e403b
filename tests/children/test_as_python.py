"""A script that has no fault cannot tell `python -m ipycudaguard` from `python`."""

import functools
import os
import random
import signal
import subprocess
import sys
import time

import pexpect
import psutil
import pytest

from children.programs import GUARD, python, write
from ipycudaguard.script.command import split

WHO = """
import os, sys
print(sys.argv, sys.path, __name__, sorted(globals()), __spec__ and __spec__.name, sys.flags)
print(globals().get("__file__"), "torch" in sys.modules, sys.stdout.write_through)
"""
SPAWN = """
import multiprocessing
print("imported as", __name__, flush=True)
def double(n): return 2 * n
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
        pool.close(); pool.join()
"""
PROGRAMS = {
    "arguments": (WHO, "sub/a.py", "--report", "x y", "-m", "--", "-h", ""),
    "module": (WHO, "-m", "sub.a", "--help"),
    "folder": (WHO, "sub"),
    "code": ("", "-c", WHO, "1"),
    "unbuffered": (WHO, "-u", "sub/a.py"),
    "missing file": ("", "nothing.py"),
    "status": ("import sys; sys.exit(3)", "sub/a.py"),
    "status as text": ("import sys; sys.exit('no data')", "sub/a.py"),
    "exception": ("def f(): raise ValueError('é')\nf()", "sub/a.py"),
    "syntax error": ("def f(:", "sub/a.py"),
    "interrupt": ("raise KeyboardInterrupt", "sub/a.py"),
    "signal": ("import signal; signal.raise_signal(signal.SIGUSR1)", "sub/a.py"),
    "killed": ("import signal; signal.raise_signal(signal.SIGKILL)", "sub/a.py"),
    "stdin": ("import sys; print(input(), sys.stdin.read().upper())", "sub/a.py"),
    "bytes": (
        r"import os; os.write(2, b'\xff\r50%\r' + b'x' * 200_000 + b'\n/no end')",
        "sub/a.py",
    ),
    "own modules": ("import json, random; print(json.mine, random.mine)", "-m", "sub.a"),
    "spawn": (SPAWN, "sub/a.py"),
    "left running": ("import os; os.system('(sleep 1.5; echo late >&2) &')", "sub/a.py"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_as_python(tmp_path, name):
    source, *arguments = PROGRAMS[name]
    for file in ("sub/a.py", "sub/__main__.py"):
        write(tmp_path, file, source)
    for file in ("json.py", "random.py") if name == "own modules" else ():
        write(tmp_path, file, "mine = __name__")
    plain, checked = (
        python(tmp_path, *way, *arguments, text=False, input=b"one\ntwo") for way in ([], GUARD)
    )
    assert (checked.returncode, checked.stdout) == (plain.returncode, plain.stdout)
    assert checked.stderr == plain.stderr
    assert plain.returncode or plain.stdout or plain.stderr


def test_pythons_flags_and_the_users_sitecustomize_reach_the_script(tmp_path):
    write(tmp_path, "a.py", WHO + "print(sys.modules['sitecustomize'].mine)")
    write(tmp_path, "lib/sitecustomize.py", "mine = 'still runs'")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, ["lib", os.environ.get("PYTHONPATH")]))}
    plain, checked = (python(tmp_path, "-u", "-O", *way, "a.py", env=env) for way in ([], GUARD))
    assert checked.stdout == plain.stdout and "still runs" in plain.stdout


def test_streams_that_share_a_file_keep_their_order(tmp_path):
    write(tmp_path, "a.py", "import os\nfor n in range(400): os.write(1 + n % 2, b'%d ' % n)")
    done = python(tmp_path, *GUARD, "a.py", stderr=subprocess.STDOUT)
    assert done.stdout.split() == [str(n) for n in range(400)]


COUNTS = """
import os, signal, sys
heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
print(os.getpid(), flush=True)
input()
sys.exit(10 + len(heard))
"""


def started(folder):
    write(folder, "a.py", COUNTS)
    env = os.environ | {"TMPDIR": str(folder)}  # A command that is killed cannot clean up.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *GUARD, "a.py"], cwd=folder, env=env, start_new_session=True, **pipes
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(tmp_path, send):
    with started(tmp_path) as guard:
        guard.stdout.readline()
        send(guard.pid, signal.SIGTERM)
        time.sleep(1)  # A second one would have come by now.
        guard.communicate(b"\n")
    assert guard.returncode == 11


def test_killing_the_command_kills_the_script(tmp_path):
    with started(tmp_path) as guard:
        guard.stdout.readline()
        wait_until(lambda: len(psutil.Process(guard.pid).children()) == 2)
        guard.kill()
        assert guard.stdout.read() == b""  # It ends, although the script's input has not.


def test_in_a_terminal(tmp_path):
    source = """
        import os, time
        print([os.isatty(fd) for fd in range(3)], tuple(os.get_terminal_size(2)))
        name = input("name? ")
        try: print("hello", name); time.sleep(60)
        except KeyboardInterrupt: time.sleep(0.5); print("saved")
    """
    write(tmp_path, "a.py", source)
    # A shell starts a background job with SIGINT ignored, and the script would inherit that.
    hears = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"cwd": tmp_path, "dimensions": (30, 99), "preexec_fn": hears}
    terminal = pexpect.spawn(sys.executable, [*GUARD, "a.py"], **options)
    terminal.expect_exact("[True, True, True] (99, 30)\r\nname? ")
    terminal.sendline("you")
    terminal.expect_exact("hello you\r\n")
    terminal.sendintr()
    terminal.expect_exact("saved\r\n")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "name a script"),
        (["--report"], "expected one argument"),
        (["--reprot", "r.json", "a.py"], "unrecognized arguments: --reprot"),
        (["--report", "a.py", "data.csv"], "would overwrite a script"),
        (["--report=nowhere/r.json", "a.py"], "its folder does not exist"),
        (["--report", ".", "a.py"], "this is a folder"),
    ],
)
def test_a_bad_command_line_runs_nothing(tmp_path, arguments, said):
    write(tmp_path, "a.py", "print('ran')")
    done = python(tmp_path, *GUARD, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr


def test_whatever_follows_the_script_is_the_scripts():
    words = ["--report", "r.json", "--report=r", "-m", "-c", "--", "-", "-h", "", "--local-rank=3"]
    chance = random.Random(0)
    for _ in range(300):
        ours = chance.choice([[], ["--report", "r.json"], ["--report=-m"]])
        early = chance.choice([[], ["--local-rank=1"]])
        name = chance.choice(
            [["a.py"], ["-m", "a"], ["-ma"], ["-c", "pass"], ["-u", "a.py"], ["-"]]
        )
        rest = chance.choices(words, k=chance.randrange(5))
        assert split([*early, *ours, *name, *rest]) == (ours, [*name, *early, *rest])
