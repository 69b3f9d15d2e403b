"""Runs a job's cells in the worker under checks, and explains how they ended."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import torch

from ipycudaguard.cell_files import FINISHED, RanCell
from ipycudaguard.children.cell import sort_out
from ipycudaguard.children.environment import checking_children
from ipycudaguard.diagnose import errors, everyday, health
from ipycudaguard.diagnose.checker import StoppedLaunch, find_report, observers
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.exceptions import (
    first_line,
    shortage,
)
from ipycudaguard.diagnose.memory import statistics
from ipycudaguard.diagnose.nan.notice import SteppedOptimizers
from ipycudaguard.diagnose.nan.watch import watching
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.threads import showing_thread_faults
from ipycudaguard.kernel.cells import Cell
from ipycudaguard.protocol import inquiry
from ipycudaguard.protocol.to_kernel import (
    CellStarted,
    ThreadFault,
    Wrote,
)
from ipycudaguard.protocol.to_worker import Job, Outcome, PastCell
from ipycudaguard.report import Report
from ipycudaguard.report.memory import size
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.table import ObjectTable
from ipycudaguard.worker import history, side_effects
from ipycudaguard.worker.shell import WorkerShell


class Execution:
    def __init__(
        self,
        job: Job,
        shell: WorkerShell,
        table: ObjectTable,
        outcome: Outcome,
    ) -> None:
        self.job, self.shell, self.table, self.outcome = job, shell, table, outcome
        self.link, self.namespace = shell.link, shell.user_ns

    def run(self) -> BaseException | None:
        error, refused = None, statistics.failed_allocations() if self.job.overhead else 0
        for position, cell in enumerate(self.job.cells):
            self.link.call(CellStarted(position))
            replayed = [RanCell(past.number, past.typed) for past in self.job.cells[:position]]
            earlier = replayed if self.job.from_nothing else self.job.shell.finished
            self.shell.meta[FINISHED] = earlier.copy
            error = self._run_cell(cell)
            self.outcome.interrupted = isinstance(error, KeyboardInterrupt)
            if self.outcome.report or self.outcome.interrupted:
                break
        if error and not self.outcome.report:
            self.outcome.ending = "error"
            self.outcome.traceback = self.shell.format_traceback(error)
            if not self.outcome.error_report:
                self.outcome.notes += _worker_only(error, self.job.lent)
        if (
            not error
            and not self.outcome.report
            and self.job.overhead
            and statistics.failed_allocations() > refused
        ):
            self.outcome.notes.append(note("caught-out-of-memory", size=size(self.job.overhead)))
        return error

    def _run_cell(self, cell: Cell) -> BaseException | None:
        job, outcome, scope = self.job, self.outcome, Scope(self.namespace, cell.filename)
        trace, optimizers, stopped = None, SteppedOptimizers(), list[Report]()
        with contextlib.ExitStack() as stack:
            if isinstance(cell, PastCell):
                stack.enter_context(history.as_it_ran(cell, job, self.shell, self.table, outcome))
                if cell.is_suspect and not cell.was_checked:
                    stack.enter_context(_first_fault(stopped))
            if job.mode == "cpu":
                from ipycudaguard.compat.cpu_mapping import on_cpu

                stack.enter_context(on_cpu())
            if job.checks:
                # Launches block here, so a wait that is saved would save nothing.
                checks = checking(scope, remembers=False)
                # An error on the CPU has killed no context, so the history is not searched for one.
                checks.requested = not job.from_nothing or job.mode == "cpu"
                stack.enter_context(checks)
                stack.enter_context(showing_thread_faults(lambda r: self.link.call(ThreadFault(r))))
            if job.checks and not job.from_nothing:
                stack.enter_context(checking_children(job.folder))
            if job.nan:
                stack.enter_context(watching(scope))
            stack.enter_context(optimizers.recording())
            if job.mode == "trace" and getattr(cell, "is_suspect", True):
                from ipycudaguard.diagnose.trace import tracing

                last = job.stop_before if cell is job.cells[-1] else None
                trace = stack.enter_context(tracing(scope, last, self._op_log(stack)))
            stack.enter_context(side_effects.reported_to(self._report_write))
            error = self.shell.execute(cell)
            sys.settrace(None)  # a debugger's "next" must not walk into our code
        sticky = health.fatal_error(wait=True)
        ctypes.CDLL(None).fflush(None)
        swallowed, callers = self.shell.swallowed or (None, ())
        self.shell.swallowed = None
        report = (error and find_report(error)) or (swallowed and find_report(swallowed))
        failed = error or swallowed
        if report and failed and report.line is None:  # A proxy's call was stopped in the kernel.
            errors.add_callers(report, failed, scope)
        report = next(iter(stopped), None) or report or self._from_children(failed, scope)
        if isinstance(cell, PastCell) and cell.raised and not (failed or report or sticky):
            outcome.drift.append(note("drift/passed", number=cell.number, error=cell.raised))
        if sticky:
            outcome.reusable = False
            report = errors.explain_device_error(error or sticky, scope)
        elif report and isinstance(cell, PastCell) and not cell.is_suspect:
            if not cell.raised:
                outcome.drift.append(note("drift/failed", number=cell.number))
            return None
        elif failed and not report:
            report = self._explain(cell, failed, scope, () if error else callers)
        if report:
            outcome.ending, outcome.report = "fault", report
            outcome.inquiry = inquiry.for_kernel(report, self.table)
            if trace:
                trace.annotate(report)
                outcome.failed_launch = trace.failed_launch if sticky else None
        if not (sticky or report) and job.checks and job.commits:
            outcome.notes += filter(None, [optimizers.after_cell(self.namespace, may_wait=True)])
        outcome.epilogue = self.shell.finish()
        return None if report else error

    def _from_children(self, error: BaseException | None, scope: Scope) -> Report | None:
        """Show the reports of the cell's child processes, except the one that explains `error`."""
        cause, others = sort_out(self.job.folder, error, scope)
        for report in others:
            self.link.call(ThreadFault(report))
        return cause

    def _explain(
        self, cell: Cell, error: BaseException, scope: Scope, callers: Any
    ) -> Report | None:
        """The report of an error that no check raised, if that error calls for one."""
        for frame, line, instruction in reversed(callers):  # A magic has caught it beneath these.
            error.__traceback__ = TracebackType(error.__traceback__, frame, instruction, line)
        report = None
        if not self.job.from_nothing:
            report = everyday.explain(error, scope, self.job.kernels_bytes)
        is_ours = report and self._may_fit_unguarded(report)
        if self.job.mode == "run" and not is_ours:
            self.outcome.error_report = report
            return None
        if report or not isinstance(error, Exception):
            return report
        if isinstance(cell, PastCell) and history.was_expected(
            cell, error, self.outcome, self.namespace
        ):
            return None
        return errors.explain_error(error, scope)

    def _op_log(self, stack: contextlib.ExitStack) -> Callable[[int], object]:
        stack.callback(os.close, fd := os.open(self.job.running_op, os.O_WRONLY | os.O_CREAT))
        return lambda ordinal: os.pwrite(fd, b"%20d" % ordinal, 0)

    def _may_fit_unguarded(self, report: Report) -> bool:
        """If a plain cell might have had the memory, this one is rolled back, and says why."""
        memory, overhead = report.memory, self.job.overhead
        if not (memory and overhead and (memory.requested or 0) - memory.free <= overhead):
            return False
        code = "context-may-be-why" if self.job.lent else "guard-may-be-why"
        report.notes.append(note(code, size=size(overhead)))
        return True

    def _report_write(self, place: str) -> None:
        if self.link.reachable and (self.job.commits or not os.path.isabs(place)):
            self.link.call(Wrote(place))


@contextlib.contextmanager
def _first_fault(found: list[Report]) -> Iterator[None]:
    """With no check, the first bad launch killed the context even if the cell caught its error."""

    def observe(error: StoppedLaunch, context: object) -> None:
        found.extend([] if found else [error.report])

    observers.append(observe)
    try:
        yield
    finally:
        observers.remove(observe)


def _worker_only(error: BaseException, lent: bool) -> list[str]:
    """A note for an error that a plain cell may not have had."""
    if isinstance(error, torch.OutOfMemoryError):
        return [] if lent else [note("copies-share-gpu")]
    if shortage(error) == "exclusive":
        return [note("maybe-exclusive")]
    unknown_op = isinstance(error, AttributeError) and "_OpNamespace" in first_line(error)
    return [note("operator-missing")] if unknown_op else []
