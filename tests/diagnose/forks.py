"""Fresh processes for the price of a fork: one server imports torch, and forks for each program."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path


@functools.cache
def _server(launcher):
    server = subprocess.Popen(
        [*launcher, __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"},
    )
    atexit.register(server.communicate)
    return server


def run(source, device, **env):
    """Run `source` where `device` works: "cpu", "cuda", or "simulated" for no other GPU."""
    import gpu

    simulated = device == "simulated"
    server = _server(tuple(gpu.launcher("cuda" if simulated else device, simulated)))
    with tempfile.TemporaryDirectory() as home:
        Path(home, "program.py").write_text(textwrap.dedent(source))
        print(json.dumps([home, env]), file=server.stdin, flush=True)
        returncode = int(server.stdout.readline())
        stdout, stderr = (Path(home, name).read_text(errors="replace") for name in "12")
    return subprocess.CompletedProcess(source, returncode, stdout, stderr)


def output(source, device, **env):
    """The JSON that a program prints last. The program must succeed."""
    done = run(source, device, **env)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def _child(home, env):
    os.chdir(home)
    os.environ.update(env)
    for fd in (1, 2):
        os.dup2(os.open(str(fd), os.O_WRONLY | os.O_CREAT), fd)
    status, path = 0, os.path.join(home, "program.py")
    try:
        exec(compile(Path(path).read_text(), path, "exec"), {"__name__": "__main__"})
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    import pytest  # noqa: F401

    import ipycudaguard.diagnose.trace  # noqa: F401

    for request in sys.stdin:
        if not (pid := os.fork()):
            _child(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
