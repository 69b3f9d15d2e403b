"""The process that workers are forked from. It has the kernel's imports and no CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ipycudaguard.state import settings
from ipycudaguard.state.provenance import package

WORKER = "ipycudaguard.worker.main"
DESCRIPTORS = ("channel", "stdout", "stderr", "crash", "outbound", "inbound")
_NOT_INITIALIZED = 3


@dataclass
class Order:
    """How to make one worker."""

    early: dict[str, Any]
    modules: list[str]
    environment: dict[str, str]
    # How the kernel's shell looks to libraries.
    looks: dict[str, Any]
    # A command to start a fresh interpreter under, which may be empty. None means fork.
    launcher: list[str] | None = None
    descriptors: dict[str, int] = field(default_factory=dict)


def python_command(module: str, function: str, *args: Any) -> list[str]:
    """A command that calls `function` in an interpreter like this one."""
    program = (
        "import sys, json; sys.path[:], args = json.loads(sys.argv[1]); "
        f"from {module} import {function}; {function}(*args)"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    arguments = json.dumps([list(map(os.fspath, sys.path)), args])
    return [sys.executable, *flags, "-P", "-c", program, arguments]


def serve(control: int) -> None:
    Template(control).run()


class Template:
    def __init__(self, control: int) -> None:
        self.socket = socket.socket(fileno=os.dup(control))
        self.control: Connection[Any, Any] = Connection(control)
        self.tried: set[str] = set()
        self.worker = 0
        self.spawned: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if (order := self.control.recv()) is None:
                    self.control.send(self._reap())
                    continue
                fds = socket.recv_fds(self.socket, 1, len(DESCRIPTORS))[1]
                order.descriptors = dict(zip(DESCRIPTORS, fds, strict=True))
                self._reap()
                self._start(order)
                for fd in fds:
                    os.close(fd)
        self._reap()
        os._exit(0)

    def _start(self, order: Order) -> None:
        settings.apply(settings.EARLY, order.early)
        if order.launcher is not None:
            self.spawned = subprocess.Popen(
                [*order.launcher, *python_command(WORKER, "serve", order.descriptors, order.looks)],
                env=os.environ | order.environment,
                pass_fds=list(order.descriptors.values()),
                stderr=order.descriptors["stderr"],
                process_group=0,
            )
            self.worker = self.spawned.pid
            return
        worker = importlib.import_module(WORKER)
        worker.resemble(order.looks)
        unknown = [name for name in order.modules if name not in sys.modules]
        self._learn([name for name in unknown if name not in self.tried])
        self.tried.update(unknown)
        worker.prepare()
        gc.freeze()  # or a collection in the worker would copy every page
        self.worker = os.fork()
        if not self.worker:
            os.setpgid(0, 0)
            self.control.close()
            self.socket.close()
            os.environ.update(order.environment)
            worker.serve(order.descriptors, order.looks)

    def _reap(self) -> int | None:
        """End the worker with all that it started, and return how it ended."""
        if not self.worker:
            return None
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.worker, signal.SIGKILL)
        worker, spawned, self.worker, self.spawned = self.worker, self.spawned, 0, None
        return spawned.wait() if spawned else os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])

    def _learn(self, modules: list[str]) -> None:
        """Import all that leaves this process fit to fork. Each worker imports the rest."""
        if not modules or self._try(modules):
            return
        groups = [list(names) for _, names in itertools.groupby(modules, package)]
        if len(groups) > 1:
            for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
                self._learn([name for names in half for name in names if name not in sys.modules])

    def _try(self, modules: list[str]) -> bool:
        """Import in a child. If that does no harm, the child carries on as the template."""
        verdict, report = os.pipe()
        if child := os.fork():
            os.close(report)
            if os.read(verdict, 1):
                os._exit(0)
            os.close(verdict)
            os.waitpid(child, 0)
            return False
        os.close(verdict)
        import_quietly(modules)
        if threading.active_count() > 1 or _driver_touched():
            os._exit(0)
        os.write(report, b"1")
        os.close(report)
        return True


def import_quietly(modules: list[str]) -> None:
    """Import what can be imported. A module that the cell needs will fail again, aloud."""
    for name in modules:
        if name not in sys.modules:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)


def _driver_touched() -> bool:
    """Whether a fork of this process would be refused by the CUDA driver."""
    if not (child := os.fork()):
        _exit_with_driver_status()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _NOT_INITIALIZED


def _exit_with_driver_status() -> NoReturn:
    try:
        os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
    finally:  # there is no driver
        os._exit(0)
