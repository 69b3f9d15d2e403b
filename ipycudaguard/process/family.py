"""The processes that end with a worker."""

import contextlib
import os

import psutil

# Python and torch start these for themselves, and again when they need them.
_HELPERS = (
    "resource_tracker",
    "multiprocessing.forkserver",
    "loky.",
    "torch_shm",
    "compile_worker",
)


def family(worker: psutil.Process) -> set[psutil.Process]:
    """An orphan is no longer a descendant, but is still in the worker's group."""
    found = set(worker.children(recursive=True))
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == worker.pid != pid:
                found.add(psutil.Process(pid))
    return found


def commands(worker: psutil.Process) -> dict[psutil.Process, str]:
    """The living ones that the user may miss, each with its command, which is "" for a fork."""
    found, own = {}, worker.cmdline()
    for process in sorted(family(worker), key=lambda process: process.pid):
        with contextlib.suppress(psutil.Error):
            command = "" if (words := process.cmdline()) == own else " ".join(words)
            if words and not any(name in command for name in _HELPERS):
                found[process] = command
    return found
