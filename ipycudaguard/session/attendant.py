"""The kernel's duties while a worker runs: output, prompts, progress, time and interrupts."""

from __future__ import annotations

import builtins
import contextlib
import getpass
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core import page

from ipycudaguard.diagnose.log import DeviceLog
from ipycudaguard.process.channel import Remote
from ipycudaguard.report import Report
from ipycudaguard.session.room import size


class Stop(BaseException):
    """The worker must be killed, for the reason given."""


class Interrupts:
    """Counts interrupts, and lets them raise only where that leaves nothing half done."""

    def __init__(self) -> None:
        self.count = 0
        self.heeded = 0
        self._patience = math.inf

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    @contextlib.contextmanager
    def raising(self, after: int = 0) -> Iterator[None]:
        """Let one interrupt raise, once the cell has had more than `after` of them."""
        self._patience = after
        try:
            yield
        finally:
            self._patience = math.inf

    def _on_signal(self, number: int, frame: object) -> None:
        self.count += 1
        if self.count > self._patience:
            self._patience, self.heeded = math.inf, self.count
            raise KeyboardInterrupt


class Progress:
    """One line on stderr, which appears when a step has taken longer than its patience."""

    def __init__(self) -> None:
        self._text, self._total, self._done = "", 0, 0
        self._since = self._drawn = time.monotonic()
        self._patience, self._width = 0.0, 0

    def step(self, text: str, total: int = 0, patience: float = 2.0) -> None:
        if patience != self._patience:
            self.clear()
        if not self._text:
            self._since = time.monotonic()
        self._text, self._total, self._done, self._patience = text, total, 0, patience

    def advance(self, count: int = 0) -> None:
        self._done += count
        now = time.monotonic()
        if self._text and now - self._since > self._patience and now - self._drawn > 0.25:
            amount = f", {size(self._done)}" if self._done else ""
            amount += f" of {size(self._total)}" if self._done and self._total else ""
            self._draw(f"{self._text}{amount} ({now - self._since:.0f} s)")

    def clear(self) -> None:
        # JupyterLab would show an erased line as an empty red band.
        if self._width:
            self._draw(f"{self._text}: done after {time.monotonic() - self._since:.0f} s", "\n")
        self._text, self._width = "", 0

    def _draw(self, text: str, end: str = "") -> None:
        self._drawn, self._width = time.monotonic(), max(self._width, len(text))
        sys.stderr.write(f"\r[cudaguard] {text:<{self._width}}{end}")
        sys.stderr.flush()


def show(shell: Any, kind: str, content: dict[str, Any]) -> None:
    """Show what the worker's shell has emitted."""
    sys.stdout.flush()
    sys.stderr.flush()
    if kind == "result":
        hook = shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        if content["data"]:
            hook.write_format_data(content["data"], content["metadata"])
            hook.log_output(content["data"])
        hook.finish_displayhook()
    elif kind == "traceback":
        error = type(content["name"], (Exception,), {})(content["text"])
        shell._showtraceback(type(error), error, content["lines"])
    elif kind == "page":
        page.page(content["data"])
    else:
        getattr(shell.display_pub, kind)(**content)


class Attendant:
    """Its public methods are what the worker may call."""

    def __init__(self, shell: Any, interrupts: Interrupts, timeout: float | None) -> None:
        self.shell, self.interrupts, self.timeout = shell, interrupts, timeout
        self.log, self.progress = DeviceLog(), Progress()
        self.interrupt_worker: Callable[[], None] = lambda: None
        self.on_next_cell: Callable[[int], bool] = lambda position: True
        self.on_thread_fault: Callable[[Report], object] = lambda report: None
        # When the cell's code began and ended.
        self.began: float | None = None
        self.ended: float | None = None
        self._audible = False
        self._stream = "stdout"

    def on_output(self, stream: str, text: str) -> None:
        # Until the cell begins, the worker only repeats imports that the user has seen.
        live = self.log.feed(text, stream)
        if live and self._audible:
            if stream != self._stream:
                getattr(sys, self._stream).flush()
                self._stream = stream
            getattr(sys, stream).write(live)

    def on_tick(self) -> None:
        interrupts = self.interrupts
        self.progress.advance()
        if interrupts.count and self.began is None:
            raise KeyboardInterrupt
        if interrupts.count > 1:
            raise Stop("The cell was interrupted twice, and its worker was killed")
        if interrupts.count > interrupts.heeded and self.ended is None:
            interrupts.heeded = interrupts.count
            self.interrupt_worker()
            self.progress.step("waiting for the cell to stop; interrupt again to roll it back")
        running = self.began is not None and self.ended is None
        if running and self.timeout and time.monotonic() - (self.began or 0) > self.timeout:
            raise Stop(f"The cell ran for more than {self.timeout:g} s, and its worker was killed")

    def close(self) -> None:
        self.progress.clear()
        if (rest := self.log.close()) and self._audible:
            getattr(sys, self._stream).write(rest)

    def started(self) -> None:
        self.progress.clear()
        self.log, self.began = DeviceLog(), time.monotonic()
        self.next_cell(0)

    def next_cell(self, position: int) -> None:
        self._audible = self.on_next_cell(position)

    def finished(self) -> None:
        self.ended = time.monotonic()
        self.progress.clear()
        self.progress.step("collecting the cell's changes")

    def moved(self, count: int) -> None:
        self.progress.advance(count)

    def show(self, kind: str, content: dict[str, Any]) -> None:
        if self._audible:
            show(self.shell, kind, content)

    def thread_fault(self, report: Report) -> None:
        if self._audible:
            self.on_thread_fault(report)

    def ask(self, prompt: str, secret: bool) -> str:
        with self._for_the_cell():
            return getpass.getpass(prompt) if secret else builtins.input(prompt)

    def magic(self, name: str, line: str) -> None:
        with self._for_the_cell():
            result = self.shell.run_line_magic(name, line)
            if result is not None:
                self.shell.displayhook(result)

    @contextlib.contextmanager
    def _for_the_cell(self) -> Iterator[None]:
        try:
            with self.interrupts.raising():
                yield
        except (Exception, KeyboardInterrupt) as error:
            raise Remote(error) from None
