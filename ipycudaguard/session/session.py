"""The session: runs cells under the guard, and remembers what can still be done about a fault."""

import atexit
import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.exceptions import shown_as
from ipycudaguard.guard.block_cache import BlockCache
from ipycudaguard.guard.capacity import NeedsLoan
from ipycudaguard.guard.commit import commit_making_room
from ipycudaguard.guard.host_work import HostWork
from ipycudaguard.guard.idle import IdleWatch
from ipycudaguard.guard.interrupts import Interrupts
from ipycudaguard.guard.monitor import Monitor, show
from ipycudaguard.guard.plan import Costs, Plan
from ipycudaguard.guard.pool import Pool
from ipycudaguard.guard.run import WorkerRun
from ipycudaguard.guard.standby import Standby
from ipycudaguard.guard.transaction import Transaction
from ipycudaguard.kernel import cells
from ipycudaguard.kernel.failure import Failure, FailureLog
from ipycudaguard.kernel.history import Entry, History, Source
from ipycudaguard.kernel.options import Options
from ipycudaguard.protocol import inquiry
from ipycudaguard.protocol.to_kernel import Output
from ipycudaguard.report import GuardError, Report, wording
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import code_of, note
from ipycudaguard.report.traceback import addition
from ipycudaguard.session.holding import Held, Holding
from ipycudaguard.state.modules import assignments
from ipycudaguard.state.modules.resolver import Resolver, specials

_SAID_ONCE = """compiles-again library-state-stays library-too-large loader-restarts nan/noticed
    native-setting no-shared-memory own-number own-pid own-registry set-order set-order/made
    set-order/new shared-with-others string-hash view-base""".split()


class Screen(Protocol):
    def fail(self, report: Report, failure: Failure | None) -> GuardError:
        """Show a report, and return the error that ends its cell."""

    def passed(self, report: Report) -> None:
        """Show the verdict of a replay in which nothing failed."""


class Session:
    """Methods that end a cell return its exception, so that no traceback holds their locals."""

    def __init__(self, shell: Any, history: History, failures: FailureLog, screen: Screen) -> None:
        self.shell, self.history, self.failures, self.screen = shell, history, failures, screen
        self.pool, self._pool_is_taken = Pool(shell), threading.Lock()
        self.cache, self.holding = BlockCache(self.pool, shell.user_ns), Holding()
        self._standby, self._idle = Standby(self.pool, self.cache, shell), IdleWatch(self.pool)
        self.costs: Costs | None = None
        self.why_no_work = "No guarded cell has left work to keep."
        self.restored_imports: list[str] = []
        self._epilogue: list[Output] = []
        self._assigned: set[assignments.Target] = set()
        self._read = 0
        self._said: set[str] = set()
        atexit.register(self.pool.close)

    def close(self) -> None:
        atexit.unregister(self.pool.close)
        self.discard("The extension was unloaded.")
        self.stop()

    def run(self, source: Source, options: Options) -> BaseException | None:
        """Run one guarded cell."""
        try:
            health.require_context()
            plan = Plan([cells.prepare(self.shell, source, self.history.number)], options)
            with self.running(plan) as run:
                failure = self.failures.new(source, options)
                failure.random, failure.digest = run.sent.random, run.sent.digest
                return self.conclude(run, failure, source)
        except (GuardRefused, KeyboardInterrupt, SyntaxError) as error:
            return self.refuse(error)

    def refuse(self, error: BaseException) -> BaseException:
        """The error of a cell that changed nothing, without the frames of our machinery."""
        if entry := self.history.entry:
            entry.roll_back()
        if isinstance(error, KeyboardInterrupt):
            shown_as(error, [note("interrupted-early")])
        error.__context__ = None
        return error.with_traceback(None)

    @contextlib.contextmanager
    def running(self, plan: Plan) -> Iterator[WorkerRun]:
        """Run a plan in a transaction. It rolls back unless the block commits it or holds it."""
        with self._pool_for(plan) as (pool, cache):
            with contextlib.suppress(NeedsLoan), self._attempt(plan, pool, cache) as run:
                yield run
                return
            with self._attempt(dataclasses.replace(plan, needs_loan=True), pool, cache) as run:
                yield run

    @contextlib.contextmanager
    def _pool_for(self, plan: Plan) -> Iterator[tuple[Pool, BlockCache]]:
        """The warm worker, unless a subshell's cell is using it.

        A run that commits nothing ends its worker, so it does not get one that keeps anything.
        """
        would_lose = not plan.commits and self.pool.kept()
        if would_lose or not self._pool_is_taken.acquire(blocking=False):
            with contextlib.closing(Pool(self.shell)) as spare:
                yield spare, BlockCache(spare, self.shell.user_ns)
            return
        try:
            if plan.from_nothing:
                self.pool.retire()  # The next worker has imported none of the user's modules.
            self._standby.is_wanted |= not plan.from_nothing
            yield self.pool, self.cache
        finally:
            self._pool_is_taken.release()
            if not (plan.from_nothing or plan.tool):
                self.pool.replace_worker(plan.options)

    @contextlib.contextmanager
    def _attempt(self, plan: Plan, pool: Pool, cache: BlockCache) -> Iterator[WorkerRun]:
        for text in self.shell.history_manager.input_hist_parsed[self._read :]:
            self._assigned |= assignments.targets(text)
            self._read += 1
        monitor = Monitor(self.shell, plan, lambda report: self.screen.fail(report, None))
        transaction = Transaction(Resolver(pool.watcher, specials(self.shell)))
        run = WorkerRun(pool, cache, monitor, transaction)
        with monitor.interrupts.held():
            try:
                with transaction:
                    run.run(self._assigned)
                    self._assigned |= assignments.targets(plan.cells[-1].source)
                    if (asked := run.outcome.inquiry) and (report := run.outcome.report):
                        objects = run.transaction.table.objects
                        inquiry.adopt(report, asked, objects, run.shell.user_ns)
                    yield run
            finally:
                self.say(run.warnings)
                run.costs.end_part("return")
                self.costs = run.costs

    def conclude(self, run: WorkerRun, failure: Failure, source: Source) -> BaseException | None:
        """Commit the cell's work, or hold it and show the report."""
        outcome, monitor = run.outcome, run.monitor
        if outcome.report:
            self.say(run.notes)
            for output in outcome.epilogue if run.plan.shows_output else ():
                show(self.shell, output)
            outcome.report.notes += self._hold(run, failure, source)
            if entry := self.history.entry:
                entry.roll_back()
            return self.screen.fail(outcome.report, failure)
        printed = [] if monitor.asserts_reported else monitor.log.asserts
        self.say(note("assert-printed", count=a.count, condition=a.condition) for a in printed)
        if outcome.payload is None:
            self.say(run.notes)
            raise GuardRefused(note("pack-failed", reason=outcome.problem))
        monitor.progress.step("bringing the changes back")
        try:
            committed = commit_making_room(run.transaction, monitor.interrupts, run.pool, self.say)
        except GuardRefused:
            run.pool.retire()  # or its next cell would overwrite the held results
            self.say(n for n in self._hold(run, failure, source) if code_of(n) != "work-done")
            raise
        finally:
            monitor.progress.clear()
        run.costs.returned = committed.returned
        for result in committed.results:
            self.shell.displayhook.update_user_ns(result)
            self.shell.displayhook.fill_exec_result(result)
        self.say(run.notes + committed.notes)
        self._epilogue = outcome.epilogue
        if run.plan.mode != "run":
            self._record(
                failure, source, type(committed.error).__name__ if committed.error else None
            )
            for work in [work for work in self.holding.works if work.failure is failure]:
                self._let_go(work, "A replay has done the cell's work.", quietly=True)
        if outcome.error_report:
            self.screen.fail(outcome.error_report, failure)
            if committed.error:
                shown_as(committed.error, [*outcome.traceback, *addition(outcome.error_report)])
        if committed.error:
            self.failures.add(failure, failure.entry)
            return committed.error
        self.show_epilogue()
        if monitor.interrupts.count > monitor.interrupts.handled:
            # It came too late for this cell, but Run All must stop.
            return shown_as(KeyboardInterrupt(), [note("interrupted-late")])
        return None

    def say(self, notes: Iterable[str]) -> None:
        """Print what was not exact. A remark on a variable's nature is made only once."""
        for text in dict.fromkeys(notes):
            # The time that compiling took differs from cell to cell, but the remark is the same.
            gist = "compiles-again" if code_of(text) == "compiles-again" else text
            if gist not in self._said:
                print(f"cudaguard: {text}", file=sys.stderr)
            if code_of(text) in _SAID_ONCE:
                self._said.add(gist)

    def show_epilogue(self) -> None:
        epilogue, self._epilogue = self._epilogue, []
        for output in epilogue:
            show(self.shell, output)

    def keep(self, force: bool = False, number: int | None = None) -> str:
        """Commit held work. Raises GuardRefused if none is held that still fits."""
        if (work := self.holding.find(number)) is None:
            why = self.why_no_work if number is None else note("no-work-of-cell", number=number)
            raise GuardRefused(" ".join([why, *self.holding.reminders()]))
        health.require_context()
        transaction = work.transaction
        if not force and (conflicts := transaction.conflicts(work.changed)):
            names = ", ".join(f"`{name}`" if name.isidentifier() else name for name in conflicts)
            cell = "" if number is None else f" {number}"
            raise GuardRefused(note("keep-conflict", names=names, cell=cell))
        transaction.bring_back(work.changed)
        interrupts = Interrupts()
        with interrupts.held():
            self.say(commit_making_room(transaction, interrupts, self.pool, self.say).notes)
            work.failure.settle("kept", work.describe_kept())
            error = GuardError.__name__ if transaction.outcome.report else None
            self._record(work.failure, work.source, error)
            self._let_go(work, "The work has been kept.", quietly=True)
            self.failures.notify()
        return " ".join([work.describe_kept(), *self.holding.reminders()])

    def discard(self, why: str) -> None:
        for work in list(self.holding.works):
            self._let_go(work, why)
        self.why_no_work = why
        self.failures.notify()

    def after_cell(self, defaults: Options) -> None:
        self.show_epilogue()
        if self._pool_is_taken.locked():  # by a subshell's cell, which comes here when it ends
            return
        for work in list(self.holding.works):
            if name := work.transaction.abandoned():
                self._let_go(work, note("work-abandoned", name=name))
        self.cache.after_cell()
        self.pool.options = defaults
        said, self.pool.notes = self.pool.notes, []
        self.say(said)
        if not self.history.death:
            self.say(self._idle.after_cell())
            self._standby.resume()

    def stop(self) -> str:
        """End every process of ours. None starts again until a cell needs a worker."""
        pool = self.pool
        self._standby.stop()
        said: str = note("worker-stopped/context" if pool.has_context else "worker-stopped/host")
        if kept := pool.kept():
            said = f"{said} {note('lost-with-worker', names=wording.names(kept))}"
        elif not (pool.worker and pool.worker.is_alive()):
            said = note("no-worker")
        pool.close()
        return said

    def make_room(self) -> list[str]:
        """The kernel has run out of the GPU's memory. Returns what to say of the waiting worker."""
        if not self.pool.has_context:
            return []
        return [note("idle-worker-ended" if self.pool.give_up_context() else "idle-worker")]

    def free(self, work_holds_memory: bool, force: bool) -> list[str]:
        """Our share of `%cudaguard free`. Returns what to say."""
        said: list[str] = []
        if work_holds_memory and force:
            self.discard("`%cudaguard free --force` has let the failed cell's work go.")
        if work_holds_memory:
            said.append(note("work-dropped" if force else "work-not-freed"))
        kept = wording.names(self.pool.kept())
        if self.pool.has_context and kept and not force:
            said.append(note("worker-not-freed", names=kept))
        elif self.pool.has_context:
            self.pool.retire()
            said.append(note("worker-ended"))
            said += [note("lost-with-worker", names=kept)] if kept else []
        self.pool.watcher.deep_snapshots.clear()
        return said

    def _let_go(self, work: Held, why: str, quietly: bool = False) -> None:
        notes = self.holding.drop(work, why)
        self.say([] if quietly else notes)
        self.why_no_work = notes[0] if notes and not quietly else why

    def _hold(self, run: WorkerRun, failure: Failure, source: Source) -> list[str]:
        """Returns what to say of this cell's work, and of any that has made room for it."""
        outcome, saving = run.outcome, run.saving
        if failure.kept and source.raw == failure.source.raw:
            return [note("replay-after-keep")]
        if outcome.payload is None:
            why = f"The work could not be packed ({outcome.problem})." if outcome.problem else None
            self.why_no_work = why or "The worker was lost, and the cell's work with it."
            failure.why_no_work = self.why_no_work
            return []
        shortfall = HostWork(run).notes() if outcome.host_only else None
        changed = sorted(
            {*run.transaction.changed_variables(), *run.sent.holders_of(outcome.payload.updates)}
        )
        work = Held(
            run.transaction, failure, source, run.monitor.seconds, changed, shortfall=shortfall
        )
        if saving.is_chosen and saving.last:
            work.seconds, work.steps = saving.seconds, saving.last.steps
            work.shortfall = saving.last.outcome.notes
        notes = self.holding.add(work)
        self.failures.notify()
        return notes

    def _record(self, failure: Failure, source: Source, error: str | None) -> None:
        """Work that a replay or `keep` has committed belongs in the history, at this place."""
        entry = Entry(source.raw, failure.number, None)
        entry.error, entry.seconds = error, self.costs.seconds.get("run", 0) if self.costs else 0
        self.failures.add(failure, entry)
        entries, running = self.history.entries, self.history.entry
        entries.insert(len(entries) - (running in entries[-1:]), entry)
