"""`sys.stdout` and `sys.stderr`, written straight to the pipes that native code writes to."""

import contextlib
import fcntl
import io
import sys
import termios
import time


class _Pipe(io.FileIO):
    last = 0

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if _Pipe.last != self.fileno():
            _await_empty(_Pipe.last)  # two pipes keep no order between them
            _Pipe.last = self.fileno()
        rest = memoryview(data).cast("B")
        while len(rest):
            rest = rest[super().write(rest) :]
        return len(data)


def _await_empty(fd: int) -> None:
    deadline = time.monotonic() + 0.5
    with contextlib.suppress(OSError):
        while fd and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
            if time.monotonic() > deadline:
                return
            time.sleep(0.0002)


def _stream(fd: int) -> io.TextIOWrapper:
    raw = _Pipe(fd, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


STDOUT, STDERR = _stream(1), _stream(2)


def install() -> None:
    sys.stdout, sys.stderr = STDOUT, STDERR
    for original in (sys.__stdout__, sys.__stderr__):
        if isinstance(original, io.TextIOWrapper):
            original.reconfigure(write_through=True, line_buffering=True)
