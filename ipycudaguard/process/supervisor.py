"""The kernel's handles on the template and on one worker."""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ipycudaguard.process.channel import Channel, Disconnected
from ipycudaguard.process.template import DESCRIPTORS, Order, python_command
from ipycudaguard.state.memory import Arena

_TICK = 0.1
_PIPE_READ = 1 << 16


def private_file(in_memory: bool) -> int:
    """A file with no name, which only a process that is handed the descriptor can open."""
    if in_memory:
        return os.memfd_create("ipycudaguard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _text(fd: int) -> str:
    return os.pread(fd, 1 << 20, 0).decode(errors="replace")


class Template:
    """Started on first use, in a session of its own, since Jupyter signals the kernel's group."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.control: Connection[Any, Any] = Connection(os.dup(self.socket.fileno()))
        lifeline, self._lifeline = os.pipe()
        self._log = private_file(in_memory=False)
        template = python_command("ipycudaguard.process.template", "serve", theirs.fileno())
        with theirs, open(lifeline):
            self.keeper = subprocess.Popen(
                python_command(
                    "ipycudaguard.process.keeper", "keep", lifeline, theirs.fileno(), template
                ),
                pass_fds=[lifeline, theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def is_alive(self) -> bool:
        # It never speaks unasked, so anything to read is the end of the stream.
        return self.keeper.poll() is None and not self.control.poll()

    def start(self, order: Order, descriptors: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # the worker's channel will report it
            self.control.send(order)
            socket.send_fds(self.socket, [b"."], descriptors)

    def reap(self) -> int | None:
        """Kill the worker if it lives, and return its exit status if that can be known."""
        with contextlib.suppress(EOFError, ConnectionError):
            self.control.send(None)
            status: int | None = self.control.recv()
            return status
        return None

    def log(self) -> str:
        return _text(self._log)

    def close(self) -> None:
        self.control.close()
        self.socket.close()
        os.close(self._lifeline)
        os.close(self._log)
        self.keeper.terminate()
        self.keeper.wait()


class Worker:
    """One worker: its channel, its two output pipes, and the files that carry bytes each way."""

    def __init__(self, template: Template, order: Order, in_memory: bool) -> None:
        self.template, self.order = template, order
        self.process: psutil.Process | None = None
        self.on_output: Callable[[str, str], None] = lambda stream, text: None
        self.on_tick: Callable[[], None] = lambda: None
        self.outbound, self.inbound = Arena(private_file(in_memory)), Arena(private_file(in_memory))
        self._crash = private_file(in_memory)
        ours, theirs = (end.detach() for end in socket.socketpair())
        self.channel = Channel(ours)
        self.channel.wait = self._wait
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        given = {"channel": theirs}
        for stream in ("stdout", "stderr"):
            source, given[stream] = os.pipe()
            os.set_blocking(source, False)
            self._pipes[source] = stream, codecs.getincrementaldecoder("utf-8")("replace")
        kept = {"crash": self._crash, "outbound": self.outbound.fd, "inbound": self.inbound.fd}
        template.start(order, [(given | kept)[name] for name in DESCRIPTORS])
        for fd in given.values():
            os.close(fd)

    def await_birth(self) -> None:
        if self.process is None:
            pid = self.channel.reply()
            try:
                self.process = psutil.Process(pid)
            except psutil.NoSuchProcess:
                raise Disconnected from None

    def is_alive(self) -> bool:
        try:
            process = self.process
            return not process or (process.is_running() and process.status() != "zombie")
        except psutil.NoSuchProcess:
            return False

    def await_death(self) -> None:
        """A dying process closes its channel first. Killing it then would hide its own status."""
        deadline = time.monotonic() + 5
        while self.process and self.is_alive() and time.monotonic() < deadline:
            self.relay()
            time.sleep(0.005)

    def interrupt(self) -> None:
        """Signal the worker's group, as Jupyter signals a kernel's."""
        if self.process and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGINT)

    def stacks(self) -> str:
        """Ask the living worker where it is."""
        if self.process and self.is_alive():
            with contextlib.suppress(psutil.Error):
                self.process.send_signal(signal.SIGUSR1)
            deadline, size = time.monotonic() + 1, 0
            while time.monotonic() < deadline:
                time.sleep(0.02)
                if 0 < size == (size := os.fstat(self._crash).st_size):
                    break
        return self.crash_dump()

    def crash_dump(self) -> str:
        return _text(self._crash)

    def end(self) -> int | None:
        """Kill the worker and its children, relay its last words, and return its exit status."""
        if self.process is None:
            return None  # the template is still importing, and will reap it at the next order
        family = [self.process]
        with contextlib.suppress(psutil.Error):
            family += self.process.children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        status = self.template.reap()
        self.relay()
        return status

    def close(self) -> None:
        """Close everything but the arenas, which may hold work to keep."""
        self.channel.close()
        self.channel.wait = lambda: None  # with no cycle left, the arenas close when let go
        for fd in (*self._pipes, self._crash):
            os.close(fd)
        self._pipes.clear()

    def relay(self) -> None:
        """Pass on what the pipes hold now. A child that never stops writing cannot stall this."""
        for fd, (stream, decoder) in list(self._pipes.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(fd, _PIPE_READ):
                    self.on_output(stream, decoder.decode(data))
                else:
                    os.close(fd)
                    del self._pipes[fd]

    def _wait(self) -> None:
        channel, poller = self.channel.connection.fileno(), select.poll()
        for fd in (channel, *self._pipes):
            poller.register(fd, select.POLLIN)
        while True:
            self.on_tick()
            ready = dict(poller.poll(_TICK * 1000))
            self.relay()  # first, since the worker wrote it before the message
            if channel in ready:
                return
            for fd in ready.keys() - self._pipes.keys():
                poller.unregister(fd)
            if not ready and not self.is_alive():  # a child of it holds the channel open
                raise Disconnected
