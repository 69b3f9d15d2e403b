"""Outlives the template and its workers, to end them all when the kernel goes.

    kernel ── lifeline ──> watchdog ── starts ──> template ── os.fork ──> worker ──> its children

It runs as a script and imports little, so nothing that hangs or crashes can take it along.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def watch(lifeline: int, handed_on: list[int], command: list[str]) -> None:
    kernel = os.getppid()
    if sys.platform == "linux":  # orphans become our children, so that we can find them
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    template = subprocess.Popen(command, pass_fds=handed_on)
    for fd in handed_on:
        os.close(fd)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # A fork of the kernel holds the lifeline open, so the parent's pid is watched as well.
        while not select.select([lifeline], [], [], 0.5)[0] and os.getppid() == kernel:
            _reap(os.WNOHANG)
    finally:
        while family := psutil.Process().children(recursive=True):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            _reap(0)
        template.wait()


def _reap(options: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            options = os.WNOHANG
