"""The process that workers are forked from. It has the kernel's imports and no CUDA driver."""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ipycudaguard.compat import probe, python_for_worker
from ipycudaguard.compat.native_frames import handler_works
from ipycudaguard.process import safe_imports
from ipycudaguard.process.channel import Channel, Disconnected
from ipycudaguard.process.safe_imports import Status, import_safely
from ipycudaguard.protocol.to_worker import Descriptors, Reap, StartWorker
from ipycudaguard.state import settings
from ipycudaguard.state.differences import fixed_seed

WORKER = "ipycudaguard.worker.main"


def python_command(module: str, function: str, *args: Any) -> list[str]:
    """A command that calls `function` in an interpreter like this one."""
    program = (
        "import sys, json; sys.path[:], args = json.loads(sys.argv[1]); "
        f"from {module} import {function}; {function}(*args)"
    )
    flags = python_for_worker.interpreter_flags()
    arguments = json.dumps([list(map(os.fspath, sys.path)), args])
    return [sys.executable, *flags, "-P", "-c", program, arguments]


def with_hash_seed(environment: Mapping[str, str]) -> dict[str, str]:
    """The new process gets the seed that this one started with, and so the same order of sets."""
    return {**environment, "PYTHONHASHSEED": fixed_seed() or "random"}


def serve(control: int, status: int) -> None:
    probe.silent = True
    handler_works()  # The workers inherit its answer, and this process is still small to fork.
    Template(control, Status(status)).run()


class Template:
    def __init__(self, control: int, status: Status) -> None:
        self.status, self.harmful = status, safe_imports.Harmful()
        self.socket = socket.socket(fileno=os.dup(control))
        self.control = Channel(control)
        self.tried: set[str] = set()
        self.worker = self.examined = 0
        self.spawned: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        self.status.write("waiting")
        routes = StartWorker.handled_by(self._start), Reap.handled_by(lambda _: self._reap())
        with contextlib.suppress(Disconnected, ConnectionError), self.control.serving(*routes):
            while True:
                self.control.serve_one()
        self._reap()
        os._exit(0)

    def _start(self, request: StartWorker) -> None:
        files = Descriptors(*socket.recv_fds(self.socket, 1, len(Descriptors._fields))[1])
        self._reap()
        settings.apply(settings.EARLY, request.early)
        if request.launcher is None:
            self._fork(request, files)
        else:
            self.spawned = subprocess.Popen(
                [*request.launcher, *python_command(WORKER, "serve", files, request.shell)],
                env=with_hash_seed(os.environ | request.environment),
                pass_fds=files,
                stderr=files.stderr,
                process_group=0,
            )
            self.worker = self.spawned.pid
        for fd in files:
            os.close(fd)

    def _fork(self, request: StartWorker, files: Descriptors) -> None:
        gc.disable()  # Nearly all that an import makes lives on, so collections would waste time.
        self.status.write("importing torch")
        worker = importlib.import_module(WORKER)
        worker.resemble(request.shell)
        if unknown := [n for n in request.modules if n not in sys.modules and n not in self.tried]:
            self.harmful |= safe_imports.recall()
            import_safely(unknown, self.harmful, self.status)
            self.tried.update(unknown)
        if self.examined != len(sys.modules):  # Only an import changes anything in this process.
            self.status.write("examining the imported modules")
            worker.prepare()
            self.examined = len(sys.modules)
        missing = (self.harmful[name] or name for name in request.modules if name in self.harmful)
        causes = ", ".join(sorted({name.partition(".")[0] for name in missing})[:3])
        self.status.write(f"importing {causes}, which cannot be forked" if causes else "waiting")
        gc.freeze()  # or a collection in the worker would copy every page
        gc.enable()
        self.worker = os.fork()
        if not self.worker:
            os.setpgid(0, 0)
            self.control.close()
            self.socket.close()
            os.close(self.status.fd)
            os.environ.update(request.environment)
            worker.serve(files, request.shell)

    def _reap(self) -> int | None:
        """End the worker with all that it started, and return how it ended."""
        if not self.worker:
            return None
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.worker, signal.SIGKILL)
        worker, spawned, self.worker, self.spawned = self.worker, self.spawned, 0, None
        return spawned.wait() if spawned else os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
