"""Shows each failure of this kernel, and does what its report's buttons ask.

This is where the two halves meet. Only a command that needs a worker makes the `Session`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.exceptions import is_about_device, shown_as
from ipycudaguard.kernel.failure import Failure, FailureLog
from ipycudaguard.kernel.history import HEADER, History, RunningCell
from ipycudaguard.kernel.options import Options, ReplayMode
from ipycudaguard.report import GuardError, Report, latest
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.report.traceback import render_traceback
from ipycudaguard.views.display import show_notice, show_passed, show_report

if TYPE_CHECKING:
    from ipycudaguard.session.session import Session
    from ipycudaguard.views.actions import Action


class Reporter:
    """Methods that can end a cell return its exception, so that no traceback holds their locals."""

    def __init__(self, shell: Any, history: History, defaults: Options) -> None:
        self.shell, self.history, self.defaults = shell, history, defaults
        self.failures = FailureLog(history)
        self.started: Session | None = None
        # The report whose own button has started the replay that is running.
        self._pressed: Report | None = None

    @property
    def session(self) -> Session:
        if sys.platform == "win32":
            raise GuardRefused(note("needs-wsl"))
        if self.started is None:
            from ipycudaguard.session.session import Session

            self.started = Session(self.shell, self.history, self.failures, self)
        return self.started

    def fail_in_kernel(self, report: Report, cell: RunningCell | None) -> None:
        """Show the report of a fault in the kernel's own process. It has ended `cell`, if any."""
        if report.kind == "memory" and self.started:
            report.notes += self.started.make_room()
        failure = None
        if cell and cell.inline:
            failure = self.failures.new(cell.inline.source, cell.inline.options)
        elif cell:
            failure = self.failures.new(cell.entry.source, self.defaults._replace(inline=True))
        self.fail(report, failure)

    def fail(self, report: Report, failure: Failure | None) -> GuardError:
        """Show a report, with buttons if it has a failure, and return the error for its cell."""
        if failure:
            failure.reports.append(report)
            self.failures.add(failure, failure.entry)
        report.source = [line for line in report.source if line.text != HEADER]
        latest.put(report)
        if self._pressed and failure:
            self._pressed.replayed = report
        else:
            # A replay from the cell's button is shown under that button, and needs no second one.
            entry = self.history.entry
            by_button = bool(report.replay and entry and entry not in self.history.entries)
            show_report(report, Buttons(self, failure, report) if failure else None, not by_button)
        return shown_as(GuardError(report), render_traceback(report))

    def passed(self, report: Report) -> None:
        if self._pressed:
            self._pressed.replayed = report
        else:
            show_passed(report)

    @contextlib.contextmanager
    def replaying_under(self, report: Report) -> Iterator[None]:
        self._pressed = report
        try:
            yield
        finally:
            self._pressed = None

    def after_cell(self) -> None:
        """A cell, or a button's replay, has ended."""
        history, entry = self.history, self.history.entry
        is_news = entry and entry.error and not history.death
        # Running a cell again clears its outputs, so each failure on a dead context has the offers.
        is_again = entry and entry in history.entries and entry.is_failure and not entry.rolled_back
        if entry and (is_news or is_again) and (error := health.context_error()):
            last = entry if entry in history.entries else history.entries[-1]
            history.death = history.death or last
            self._announce_death(error, is_about_device(entry.message))
        elif history.death and not health.context_error():
            history.death = None
        if self.started:
            self.started.after_cell(self.defaults)
        self.failures.notify()

    def _announce_death(self, error: str, is_own_error: bool) -> None:
        if self.started:
            self.started.discard("The kernel's CUDA context has died.")
        place = note("line-may-be-innocent" if is_own_error else "error-is-unrelated")
        from ipycudaguard.notebook.memory import lost_with_context

        lost = lost_with_context(self.shell.user_ns)
        text = note("context-dead", error=error, place=place, lost=lost)
        if sys.platform != "win32":
            show_notice(f"{text}\n\n{note('after-dead-context')}", ("replay-history", "recover"))
        else:
            show_notice(text)


class Buttons:
    """What one report's buttons can do about its failure."""

    def __init__(self, reporter: Reporter, failure: Failure, report: Report) -> None:
        self._reporter, self._failure, self._report = reporter, failure, report

    def why_not(self, action: Action) -> str | None:
        reporter, failure, report = self._reporter, self._failure, self._report
        if reporter.history.death:
            return "The kernel's CUDA context is dead."
        if action == "free":
            return None if health.has_context() else "The kernel holds none of the GPU's memory."
        if action == "scan":
            if report.dataset and report.dataset.scanned == report.dataset.size:
                return "Every row has been read."
            return None if last_fault.can_scan(report) else "This failure's dataset is not at hand."
        if sys.platform == "win32":
            return note("needs-wsl")
        if report.state == "passed":
            return "The cell has passed."
        if action == "replay":
            again = reporter.failures.has_run_again(failure)
            return "The cell has been run again since." if again else None
        if reporter.started and reporter.started.holding.of(failure):
            return None
        if report.state == "kept" or failure.kept:
            return "The cell's work is in your variables already."
        return failure.why_no_work

    @property
    def number(self) -> int:
        return self._failure.number

    def held(self) -> list[str]:
        session = self._reporter.started
        return session.holding.reminders() if session else []

    def replay(self, mode: ReplayMode) -> None:
        from ipycudaguard.session.replay import CellReplay

        reporter = self._reporter
        with reporter.shell.builtin_trap, reporter.replaying_under(self._report):
            error = CellReplay(reporter.session, self._failure, mode).run()
        if error and not isinstance(error, GuardError):
            print(error or type(error).__name__, file=sys.stderr)
        reporter.after_cell()

    def keep(self) -> str:
        return self._answer(lambda: self._reporter.session.keep(number=self._failure.number))

    def scan(self) -> str:
        from ipycudaguard.diagnose.dataset import scan

        return self._answer(lambda: scan.scan(self._reporter.shell.user_ns, None, None) and "")

    def free(self) -> str:
        from ipycudaguard.notebook import memory

        return self._answer(lambda: memory.free(self._reporter.shell, self._reporter.started))

    def watch(self, callback: Callable[[], None]) -> None:
        self._reporter.failures.watch(callback)

    def _answer(self, act: Callable[[], Any]) -> str:
        try:
            return str(act())
        except GuardRefused as refusal:
            return str(refusal)
        finally:
            self._reporter.failures.notify()
