"""The session: runs cells under the guard, and remembers what can still be done about a fault."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ipycudaguard.diagnose.exceptions import shown_as
from ipycudaguard.report import GuardError, Report, latest
from ipycudaguard.session import cells, health
from ipycudaguard.session.attempt import Attempt, Costs, Plan
from ipycudaguard.session.attendant import Interrupts, show
from ipycudaguard.session.history import Entry, Source
from ipycudaguard.session.options import UNCHANGED, GuardRefused, Options
from ipycudaguard.session.originals import SET_ORDER
from ipycudaguard.session.pool import Pool
from ipycudaguard.session.work import Work
from ipycudaguard.state import patches


@dataclass(eq=False)
class Failure:
    """A failed cell, with what a faithful replay needs."""

    source: Source
    options: Options
    entry: Entry | None
    report: Report | None = None
    random: dict[str, Any] = field(default_factory=dict)
    state: int | None = None
    kept: bool = False


class Screen(Protocol):
    def report(self, report: Report, failure: Failure | None) -> None: ...

    def notice(self, text: str, offers: tuple[str, ...] = ()) -> None: ...


class Session:
    """Methods that end a cell return its exception, so that no traceback holds their locals."""

    def __init__(self, shell: Any, history: list[Entry], screen: Screen) -> None:
        self.shell, self.history, self.screen = shell, history, screen
        self.pool = Pool(cells.shell_looks(shell))
        self.entry: Entry | None = None
        self.failure: Failure | None = None
        self.costs: Costs | None = None
        self.shelved: tuple[Work, Failure] | None = None
        self.why_no_work = "No guarded cell has left work to keep."
        # The cell in which the kernel's own CUDA context was found dead.
        self.death: Entry | None = None
        self._watchers: list[tuple[Failure, Callable[[], None]]] = []
        self._epilogue: list[tuple[str, dict[str, Any]]] = []
        self._assigned: set[patches.Target] = set()
        self._read = 0
        self._said: set[str] = set()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.discard("The extension was unloaded.")
        self.pool.close()

    @property
    def number(self) -> int:
        return self.entry.number if self.entry else int(self.shell.execution_count)

    def run(self, source: Source, options: Options) -> BaseException | None:
        try:
            health.require_context()
            plan = Plan([cells.prepare(self.shell, source, self.number)], options)
            with self.attempt(plan) as attempt:
                failure = Failure(source, options, self.entry, None, attempt.random, attempt.state)
                return self.conclude(attempt, failure)
        except (GuardRefused, KeyboardInterrupt, SyntaxError) as error:
            return self.refuse(error)

    def refuse(self, error: BaseException) -> BaseException:
        """The error of a cell that changed nothing, without the frames of our machinery."""
        if self.entry:
            self.entry.rolled_back = True
        if isinstance(error, KeyboardInterrupt):
            shown_as(error, [f"KeyboardInterrupt: the cell had not started. {UNCHANGED}"])
        error.__context__ = None
        return error.with_traceback(None)

    @contextlib.contextmanager
    def attempt(self, plan: Plan) -> Iterator[Attempt]:
        """Run a plan, and hold interrupts until the caller has dealt with its work."""
        for text in self.shell.history_manager.input_hist_parsed[self._read :]:
            self._assigned |= patches.targets(text)
            self._read += 1
        interrupts = Interrupts()
        attempt = Attempt(self.shell, self.pool, interrupts, plan, self._assigned)
        attempt.attendant.on_thread_fault = lambda report: self.fail(report, None)
        with interrupts.held():
            try:
                attempt.run()
                self._assigned |= patches.targets(plan.cells[-1].source)
                yield attempt
            finally:
                self.say(attempt.casualties)
                if attempt.work:
                    attempt.work.release()
                    attempt.work = None
                attempt.time("return")
                self.costs = attempt.costs
                attempt.replace_worker()

    def conclude(self, attempt: Attempt, failure: Failure) -> BaseException | None:
        """Commit the cell's work, or shelve it and show the report."""
        outcome, work = attempt.outcome, attempt.work
        if outcome.report:
            self.say(attempt.notes)
            self._shelve(attempt, failure)
            if self.entry:
                self.entry.rolled_back = True
            return self.fail(outcome.report, failure)
        self.say(
            [
                f"No launch failed, but the output said {a.count}× that `{a.condition}` did."
                for a in attempt.attendant.log.asserts
            ]
        )
        if work is None:
            self.say(attempt.notes)
            raise GuardRefused(
                f"The cell ran, but its changes could not be brought back ({outcome.problem}). "
                f"{UNCHANGED}"
            )
        attempt.attendant.progress.step("bringing the changes back")
        work.arena.on_progress = attempt.attendant.progress.advance
        interrupts = attempt.attendant.interrupts
        try:
            work.commit(interrupts)
        except GuardRefused:
            self.pool.retire()  # its arena goes on the shelf with the work
            self._shelve(attempt, failure)
            raise
        finally:
            attempt.attendant.progress.clear()
            work.arena.on_progress = lambda count: None
        attempt.costs.returned = work.returned
        for result in work.results:
            self.shell.displayhook.update_user_ns(result)
            self.shell.displayhook.fill_exec_result(result)
        self.say(attempt.notes + work.notes)
        self._epilogue = outcome.epilogue
        if work.error:
            self.failure = failure
            return work.error
        self.show_epilogue()
        if interrupts.count > interrupts.heeded:  # too late for this cell, but Run All must stop
            return shown_as(KeyboardInterrupt(), ["KeyboardInterrupt: the cell had finished."])
        return None

    def fail(self, report: Report, failure: Failure | None) -> GuardError:
        if failure:
            failure.report, self.failure = report, failure
        report.source = [line for line in report.source if line.text != cells.HEADER]
        latest.put(report)
        self.screen.report(report, failure)
        return shown_as(GuardError(report), [f"GuardError: {report.headline}"])

    def say(self, notes: list[str]) -> None:
        """Print what was not exact. Remarks on a variable's nature are made once."""
        for note in dict.fromkeys(notes):
            if note not in self._said:
                print(f"cudaguard: {note}", file=sys.stderr)
            if note.endswith(SET_ORDER):
                self._said.add(note)

    def show_epilogue(self) -> None:
        epilogue, self._epilogue = self._epilogue, []
        for kind, content in epilogue:
            show(self.shell, kind, content)

    def keep(self, force: bool = False) -> str:
        """Adopt the shelved work. Raises GuardRefused if there is none, or it no longer fits."""
        if self.shelved is None:
            raise GuardRefused(self.why_no_work)
        health.require_context()
        work, failure = self.shelved
        if not force and (conflicts := work.conflicts()):
            names = ", ".join(f"`{name}`" if name.isidentifier() else name for name in conflicts)
            raise GuardRefused(
                f"Nothing was kept: the failed cell changed {names}, and so has the kernel since. "
                "`%cudaguard keep --force` overwrites the kernel's changes."
            )
        interrupts = Interrupts()
        with interrupts.held():
            work.commit(interrupts)
        self.say(work.notes)
        names = ", ".join(f"`{name}`" for name in work.changed_variables()) or "no variable"
        failure.kept = True
        if failure.report:
            failure.report.state = "kept"
        if failure.entry:
            failure.entry.rolled_back = False
        self.discard("The work has been kept.")
        return f"Kept the work that the cell did before it stopped. It changed {names}."

    def discard(self, why: str) -> None:
        if self.shelved:
            arena = self.shelved[0].arena
            self.shelved[0].release()
            arena.close()  # its worker has ended, and a traceback may still hold it
        self.shelved, self.why_no_work = None, why
        self.notify()

    def after_cell(self) -> None:
        self.show_epilogue()
        if self.shelved and (name := self.shelved[0].abandoned()):
            self.discard(f"`{name}` was deleted or replaced, so the failed cell's work was let go.")
        self.notify()

    def watch(self, failure: Failure, callback: Callable[[], None]) -> None:
        self._watchers.append((failure, callback))

    def notify(self) -> None:
        for _, callback in self._watchers:
            callback()
        # The answers for an earlier failure never change again.
        self._watchers = [watcher for watcher in self._watchers if watcher[0] is self.failure]

    def _shelve(self, attempt: Attempt, failure: Failure) -> None:
        problem = attempt.outcome.problem
        why = f"The work could not be packed ({problem})." if problem else None
        self.discard(why or "The worker was lost, and the cell's work with it.")
        if attempt.work:
            failure.kept = False
            attempt.work.shelve()
            self.shelved, attempt.work = (attempt.work, failure), None
