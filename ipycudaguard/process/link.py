"""The worker's end of the channel, safe for the cell's threads, forks and interrupts."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from ipycudaguard.process.channel import Channel, Disconnected
from ipycudaguard.protocol.request import R, Request
from ipycudaguard.report.messages import note


class KernelUnreachable(RuntimeError):
    """Something that only the kernel can do was asked where the kernel cannot answer."""


class KernelLink:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.pid = channel, os.getpid()
        self.open = False
        self.interruptible = False
        self._lock = threading.RLock()
        self._interrupted = False
        os.register_at_fork(after_in_child=channel.close)
        signal.signal(signal.SIGINT, self._on_interrupt)

    @property
    def reachable(self) -> bool:
        return self.open and os.getpid() == self.pid

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Have the channel alone. An interrupt waits, or the two sides would fall out of step."""
        if os.getpid() != self.pid:
            raise KernelUnreachable(str(note("proxy-in-child")))
        main = threading.current_thread() is threading.main_thread()
        with self._lock:
            if not self.open:
                raise KernelUnreachable("The guarded cell that started this thread has ended.")
            was = self.interruptible
            if main:
                self.interruptible = False
            try:
                yield
            finally:
                if main:
                    self.interruptible = was
                    if was and self._interrupted:
                        self._interrupted = False
                        raise KeyboardInterrupt

    def call(self, request: Request[R]) -> R:
        with self.turn():
            try:
                return self.channel.call(request)
            except Disconnected:
                os._exit(0)

    def begin(self) -> None:
        self.open, self._interrupted = True, False

    def end(self) -> None:
        with self._lock:
            self.open = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """While the user's code runs, an interrupt raises in it."""
        self.interruptible = True
        try:
            if self._interrupted:
                self._interrupted = False
                raise KeyboardInterrupt
            yield
        finally:
            self.interruptible = False

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.interruptible:
            raise KeyboardInterrupt
        self._interrupted = True
