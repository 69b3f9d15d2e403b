"""Runs a plan in a worker: take a worker, send the job, watch it, and explain how it ended.

It commits nothing. The outcome waits in the transaction.
"""

import contextlib
import tempfile
import time
from contextlib import ExitStack

from ipycudaguard.compat import probe
from ipycudaguard.diagnose.crash import oom_kills
from ipycudaguard.guard.block_cache import BlockCache
from ipycudaguard.guard.endings import Endings
from ipycudaguard.guard.launchers import may_launch
from ipycudaguard.guard.monitor import Monitor, Stop
from ipycudaguard.guard.plan import Costs
from ipycudaguard.guard.pool import Pool, PooledWorker
from ipycudaguard.guard.saving import Saving
from ipycudaguard.guard.sending import Sending
from ipycudaguard.guard.transaction import Transaction
from ipycudaguard.kernel import cells
from ipycudaguard.log import log
from ipycudaguard.process.channel import Disconnected
from ipycudaguard.protocol.to_worker import DeviceFailed, Outcome
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.payload import no_collection
from ipycudaguard.state.modules.assignments import Target


class WorkerRun:
    def __init__(
        self, pool: Pool, cache: BlockCache, monitor: Monitor, transaction: Transaction
    ) -> None:
        self.pool, self.cache, self.monitor, self.transaction = pool, cache, monitor, transaction
        self.shell, self.plan, self.costs = monitor.shell, monitor.plan, Costs()
        self.sent = Sending(monitor, transaction, pool, cache, self.costs)
        self.saving = Saving(monitor, transaction)
        # What must be said however the run ends, such as what became of the kernel's own objects.
        self.warnings = self.sent.warnings
        self.notes = self.sent.notes
        self._endings = Endings(monitor, transaction, pool, self.sent)

    @property
    def outcome(self) -> Outcome:
        return self.transaction.outcome

    def run(self, targets: set[Target]) -> None:
        """Raises GuardRefused, NeedsLoan or KeyboardInterrupt if the cell did not start."""
        endings, kills, is_reusable = self._endings, oom_kills(), False
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.pool.watcher.release_user_modules)
            worker = self._acquire(cleanup)
            try:
                worker = self._await_ready(worker, cleanup)
                self._run_job(worker, targets, cleanup)
                endings.report_timeout()
                is_reusable = self.outcome.reusable
            except (GuardRefused, KeyboardInterrupt) as error:
                # A worker that an interrupt finds still starting can go on starting.
                is_reusable = isinstance(error, GuardRefused) or worker.process is None
                raise
            except (MemoryError, OSError) as error:
                raise GuardRefused(note("move-failed", reason=repr(error))) from None
            except Stop as stop:
                endings.report_kill(str(stop), worker)
            except Disconnected:
                # `_await_ready` may have put another in the place of the first.
                endings.report_death(self.pool.worker or worker, oom_kills() > kills)
            finally:
                # This comes before the clean-up, since a loan needs the worker's memory back.
                if not is_reusable:
                    self.pool.retire()
                self._stop_watching(worker)
        log.debug("The job ended as %r, after %s.", self.outcome.ending, self.costs.seconds)
        if self.outcome.ending == "unloaded":
            raise endings.why_unloaded()
        if self.plan.options.save_every is not None and self.plan.commits:
            self.notes += self.saving.notes()
        if self.outcome.report:
            self.saving.choose()
            endings.complete_report(worker)
        elif self.outcome.error_report:
            cells.show_as_typed(self.outcome.error_report, self.plan.cells[0])

    def _acquire(self, cleanup: ExitStack) -> PooledWorker:
        plan, code = self.plan, cells.compiled(self.shell, self.plan.cells[-1])
        worker = self.pool.acquire(plan.options, plan.tool, may_launch(code, self.shell.user_ns))
        cleanup.enter_context(worker.reporting_to(self.monitor))
        cleanup.enter_context(worker.channel.serving(*self.monitor.routes()))
        return worker

    def _await_ready(self, worker: PooledWorker, cleanup: ExitStack) -> PooledWorker:
        progress = self.monitor.progress
        progress.step("starting the worker")
        with no_collection():
            self.pool.watcher.update(self.pool.watcher.stale())
        try:
            worker.await_ready(progress)
        except Disconnected:  # It has died while it was idle, or the template has.
            self.pool.retire()
            worker = self._acquire(cleanup)
            worker.await_ready(progress)
        self.warnings += worker.comparison.upgrades()
        self.costs.end_part("start")
        return worker

    def _run_job(self, worker: PooledWorker, targets: set[Target], cleanup: ExitStack) -> None:
        transaction = self.transaction
        folder = tempfile.TemporaryDirectory(prefix="ipycudaguard-", ignore_cleanup_errors=True)
        job = self.sent.prepare(worker, targets, cleanup.enter_context(folder), cleanup)
        failed = DeviceFailed.handled_by(lambda it: setattr(transaction, "outcome", it.outcome))
        routes = failed, *self.sent.routes(), *self.saving.routes(self.sent.proxies)
        self._endings.running_op = job.running_op
        with worker.channel.serving(*routes):
            transaction.outcome = outcome = worker.channel.call(job)
        self.cache.settle(job.cached, outcome)
        worker.has_context |= outcome.used_cuda
        worker.modules.update(outcome.imports)
        outcome.imports += self.sent.imports
        for feature, reason in outcome.unavailable.items():
            probe.give_up(feature, reason)

    def _stop_watching(self, worker: PooledWorker) -> None:
        monitor = self.monitor
        monitor.close()
        if monitor.began:
            monitor.ended = monitor.ended or time.monotonic()
            worker.cells += 1
            self.costs.end_part("send", monitor.began)
            self.costs.end_part("run", monitor.ended)
