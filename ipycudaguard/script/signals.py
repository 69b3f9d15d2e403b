"""Gives the script each signal once, whether it was sent to us or to our whole process group.

Ctrl-C and `torchrun` signal the group, and the script with it. `kill PID` reaches only us. Nothing
in a signal tells the two apart, so we ask a third member of the group whether it has it too.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
}  # fmt: skip
# A scheduler signals a job's processes one after another.
_SPREAD_SECONDS = 0.05
# It inherits the signals blocked. If we are killed, its input ends, and it kills the script too.
_WITNESS = """
import os, signal, sys
while asked := os.read(0, 1):
    if has := asked[0] in signal.sigpending():
        signal.sigwait(asked)
    os.write(1, bytes([has]))
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


@contextlib.contextmanager
def forwarding_to(script: subprocess.Popen[bytes], words: list[str]) -> Iterator[None]:
    """The witness has the script's `words` as arguments, so that `pkill -f` finds both or none."""
    with _blocked():
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, str(script.pid), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

        def forward(number: int, frame: object) -> None:
            with _blocked():
                time.sleep(_SPREAD_SECONDS)
                if not _has_signal(witness, number) and script.returncode is None:
                    os.kill(script.pid, number)

        # The handlers stay afterwards, so that a launcher's SIGTERM does not cut the report short.
        for number in _FORWARDED:
            signal.signal(number, forward)
    with witness:
        try:
            yield
        finally:
            witness.kill()


def _has_signal(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    try:
        witness.stdin.write(bytes([number]))
        return bool(witness.stdout.read(1) == b"\1")
    except (OSError, ValueError):  # It has gone.
        return False


@contextlib.contextmanager
def _blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
