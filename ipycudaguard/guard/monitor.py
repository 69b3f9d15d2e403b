"""The kernel's duties while a worker runs: output, prompts, progress, time and interrupts."""

import builtins
import contextlib
import getpass
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core import page
from IPython.core.error import StdinNotImplementedError

from ipycudaguard.compat import python_for_worker
from ipycudaguard.diagnose.device_log import DeviceLog
from ipycudaguard.guard.interrupts import Interrupts
from ipycudaguard.guard.plan import Plan
from ipycudaguard.guard.progress import Progress
from ipycudaguard.log import log
from ipycudaguard.process.channel import RemoteError
from ipycudaguard.process.supervisor import Worker
from ipycudaguard.protocol.request import Route
from ipycudaguard.protocol.to_kernel import (
    BytesMoved,
    CellFinished,
    CellStarted,
    ClearOutput,
    Display,
    Log,
    Output,
    Page,
    Prompt,
    Result,
    RunMagic,
    Show,
    ThreadFault,
    Traceback,
    Wrote,
)
from ipycudaguard.report import Report
from ipycudaguard.report.messages import note
from ipycudaguard.state.reruns import follow_ends

# How many seconds a cell that has run out of time gets to answer its interrupt.
_GRACE = 5


class Stop(BaseException):
    """The worker must be killed, for the reason given."""


def show(shell: Any, output: Output) -> None:
    """Show what the worker's shell has emitted."""
    sys.stdout.flush()
    sys.stderr.flush()
    match output:
        case Display(data, metadata, options):
            shell.display_pub.publish(data=data, metadata=metadata, **options)
        case ClearOutput(wait):
            shell.display_pub.clear_output(wait=wait)
        case Result(data, metadata):
            hook = shell.displayhook
            hook.start_displayhook()
            hook.write_output_prompt()
            if data:
                hook.write_format_data(data, metadata)
                hook.log_output(data)
            hook.finish_displayhook()
        case Traceback(name, text, lines):
            python_for_worker.show_traceback(shell, type(name, (Exception,), {})(text), lines)
        case Page(data):
            page.page(data)


def _stamp(path: str) -> list[int]:
    """SQLite may write to its log, and leave the database's own file for later."""
    return [os.stat(file).st_mtime_ns for file in (path, f"{path}-wal") if os.path.isfile(file)]


class Monitor:
    def __init__(self, shell: Any, plan: Plan, on_thread_fault: Callable[[Report], object]) -> None:
        self.shell, self.plan, self._on_thread_fault = shell, plan, on_thread_fault
        self.interrupts, self.log, self.progress = Interrupts(), DeviceLog(), Progress()
        # Which of the plan's cells is running, and when their code began and ended.
        self.position = 0
        self.began: float | None = None
        self.ended: float | None = None
        self.asserts_reported = self.could_not_prompt = False
        # Where the cell was when its time ran out.
        self.timed_out: str | None = None
        self._shows_output = False
        self._stream = "stdout"
        # Each file as it was when the cell opened it, and each address that it connected to.
        self._opened: dict[str, object] = {}

    @property
    def seconds(self) -> float:
        """How long the cell's own code has run."""
        return (self.ended or time.monotonic()) - self.began if self.began else 0.0

    def routes(self) -> list[Route]:
        return [
            CellStarted.handled_by(self._cell_started),
            CellFinished.handled_by(self._cell_finished),
            BytesMoved.handled_by(lambda moved: self.progress.advance(moved.count)),
            Log.handled_by(lambda record: log.log(record.level, "worker: %s", record.text)),
            Show.handled_by(self._show),
            Wrote.handled_by(lambda wrote: self._opened.update({wrote.place: _stamp(wrote.place)})),
            ThreadFault.handled_by(self._thread_fault),
            Prompt.handled_by(self._prompt),
            RunMagic.handled_by(self._run_magic),
        ]

    def written(self) -> list[str]:
        """The files that the cell has changed, and its connections."""
        changed = (p for p, was in self._opened.items() if not os.path.isabs(p) or _stamp(p) != was)
        return list(changed)

    def on_output(self, stream: str, text: str) -> None:
        # Until the cell begins, the worker only repeats imports that the user has seen.
        live = self.log.feed(text, stream)
        if live and self._shows_output:
            if stream != self._stream:
                getattr(sys, self._stream).flush()
                self._stream = stream
            getattr(sys, stream).write(live)

    def on_tick(self, worker: Worker) -> None:
        interrupts, timeout = self.interrupts, self.plan.options.timeout
        self.progress.advance()
        if interrupts.count and self.began is None:
            raise KeyboardInterrupt
        if interrupts.count > 1:
            raise Stop("The cell was interrupted twice, and its worker was killed")
        if interrupts.count > interrupts.handled and self.ended is None:
            interrupts.handled = interrupts.count
            worker.interrupt()
            self.progress.step("waiting for the cell to stop; interrupt again to roll it back")
        running = self.began is not None and self.ended is None
        if running and timeout and self.seconds > timeout and self.timed_out is None:
            self.timed_out = worker.stacks()
            worker.interrupt()
        elif running and timeout and self.seconds > timeout + _GRACE:
            raise Stop(note("timeout-killed", seconds=timeout))

    def close(self) -> None:
        self.progress.clear()
        follow_ends(self.written())
        if (rest := self.log.close()) and self._shows_output:
            getattr(sys, self._stream).write(rest)

    def _cell_started(self, request: CellStarted) -> None:
        if self.began is None:
            self.progress.clear()
            self.log, self.began = DeviceLog(), time.monotonic()
        self.position, self._shows_output = request.position, self.plan.shows_output
        if self.plan.announce:
            self.plan.announce(request.position)

    def _cell_finished(self, request: CellFinished) -> None:
        self.ended = time.monotonic()
        self.progress.clear()
        self.progress.step("collecting the cell's changes")

    def _show(self, request: Show) -> None:
        try:
            if self._shows_output:
                show(self.shell, request.output)
        except Exception as error:  # A plain cell's `display` would have raised it too.
            raise RemoteError(error) from None

    def _thread_fault(self, request: ThreadFault) -> None:
        if request.report.kind in ("device", "crash"):  # A child process cannot read its own log.
            self.log.annotate(request.report)
            self.asserts_reported = True
        if self._shows_output:
            self._on_thread_fault(request.report)

    def _prompt(self, request: Prompt) -> str:
        with self._raising_in_the_cell():
            try:
                return (getpass.getpass if request.secret else builtins.input)(request.text)
            except (EOFError, StdinNotImplementedError):
                self.could_not_prompt = True
                raise

    def _run_magic(self, request: RunMagic) -> None:
        with self._raising_in_the_cell():
            if (result := self.shell.run_line_magic(request.name, request.line)) is not None:
                self.shell.displayhook(result)

    @contextlib.contextmanager
    def _raising_in_the_cell(self) -> Iterator[None]:
        try:
            with self.interrupts.raising():
                yield
        except (Exception, KeyboardInterrupt) as error:
            raise RemoteError(error) from None
