"""Makes a worker's job: finds the cell's variables, makes room for their copies, packs them."""

import os
import types
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ipycudaguard.compat import python_for_worker
from ipycudaguard.diagnose.origins.cells import finished
from ipycudaguard.guard import capacity
from ipycudaguard.guard.block_cache import BlockCache
from ipycudaguard.guard.inputs import BOOKKEEPING, Inputs
from ipycudaguard.guard.lending import Loan
from ipycudaguard.guard.monitor import Monitor
from ipycudaguard.guard.plan import Costs
from ipycudaguard.guard.pool import Pool, PooledWorker
from ipycudaguard.guard.transaction import Transaction
from ipycudaguard.kernel import cells
from ipycudaguard.log import log
from ipycudaguard.protocol.request import Route
from ipycudaguard.protocol.to_kernel import Fetched, FetchVariable, NextChunk
from ipycudaguard.protocol.to_worker import Job, ShellOptions
from ipycudaguard.proxy.server import ProxyServer, user_threads
from ipycudaguard.report.memory import size
from ipycudaguard.report.messages import note
from ipycudaguard.state import settings
from ipycudaguard.state.graph import exclusive, footprint
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload, no_collection
from ipycudaguard.state.graph.stored import spread
from ipycudaguard.state.modules.assignments import Target
from ipycudaguard.state.reach import mentions


class Sending:
    """`prepare` makes the job. Afterwards this knows what was sent, and what to say of it."""

    proxies: ProxyServer
    _inputs: Inputs
    _file: BlobFile

    def __init__(
        self,
        monitor: Monitor,
        transaction: Transaction,
        pool: Pool,
        cache: BlockCache,
        costs: Costs,
    ) -> None:
        self._monitor, self._transaction, self._pool = monitor, transaction, pool
        self._plan, self._table, self._cache = monitor.plan, transaction.table, cache
        self.costs, self._payload = costs, Payload()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # The random streams that the cell started from, and a digest of its variables.
        self.random: dict[str, Any] = {}
        self.digest: int | None = None
        self.lends = False
        # The modules that the cell imports, and the variables that the kernel has worked on for it.
        self.imports: list[str] = []
        self.used_in_kernel: list[str] = []

    def prepare(
        self, worker: PooledWorker, targets: set[Target], folder: str, cleanup: ExitStack
    ) -> Job:
        plan, shell = self._plan, self._monitor.shell
        self._open_files(worker, cleanup)
        job = Job(
            plan.cells,
            plan.mode,
            plan.options.checks,
            _shell_options(shell),
            log.getEffectiveLevel(),
            nan=plan.options.nan or plan.mode == "nan",
            stop_before=plan.stop_before,
            from_nothing=plan.from_nothing,
            commits=plan.commits,
            folder=folder,
        )
        if not plan.from_nothing:
            job = self._with_variables(job, worker, cells.compiled(shell, plan.cells[0]), targets)
            if self.lends:
                self._lend(worker, cleanup)
            text = "loading the variables in the worker"
            self._monitor.progress.step(text, self.costs.sent.total())
        job.kernels_bytes, job.overhead = capacity.kernels_share(self._table)
        job.cache_keys = self._cache.keys()
        return job

    def routes(self) -> list[Route]:
        """What the worker may ask for while the cell runs."""
        fetch = FetchVariable.handled_by(self._fetch)
        return [fetch, NextChunk.handled_by(self._inputs.next_chunk), *self.proxies.routes()]

    def holders_of(self, indexes: Iterable[int]) -> set[str]:
        """The variables that reach any of these objects, even one that the cell does not name."""
        table, indexes = self._table, list(indexes)
        table.require(indexes)
        above = spread(self._payload.records, dict.fromkeys(indexes, ""))
        names = {n for n, v in table.namespace.items() if table.indexes.get(id(v)) in above}
        names.update(map(table.root, indexes))
        return {name for name in names if name.isidentifier() and not BOOKKEEPING.fullmatch(name)}

    def host_sizes(self) -> Counter[str]:
        """What the cell's variables take, the Python objects among them too."""
        return self.costs.sent + footprint.by_variable(self._table, self._payload)

    def _open_files(self, worker: PooledWorker, cleanup: ExitStack) -> None:
        transaction, advance = self._transaction, self._monitor.progress.advance
        self._file = BlobFile(os.dup(worker.outbound), on_progress=advance)
        cleanup.callback(self._file.close)
        cleanup.callback(self._file.clear)
        results = transaction.open_results(worker.inbound, advance)
        self._inputs = Inputs(self._table, worker.comparison)
        interruptible = self._monitor.interrupts.raising
        self.proxies = ProxyServer(transaction.detector, self._file, results, interruptible)
        self.proxies.checks = self._plan.options.checks
        cleanup.callback(self._finish)

    def _with_variables(
        self, job: Job, worker: PooledWorker, code: types.CodeType, targets: set[Target]
    ) -> Job:
        plan, table, inputs = self._plan, self._table, self._inputs
        progress = self._monitor.progress
        self._payload, self.imports = inputs.payload, sorted(mentions(code).imports)
        if self._monitor.shell.ast_transformers:
            self.notes.append(note("ast-transformers"))
        table.marks_batches = bool(user_threads())
        table.list_stand_ins(worker.stand_ins)
        self.random = settings.capture(settings.RANDOM) | plan.random
        with self._monitor.interrupts.raising(), no_collection():
            progress.step("finding what the cell uses")
            self.notes += inputs.gather(plan.cells[0], code, targets, self.random)
            self._find_room(worker)
            freeable = [] if plan.mode == "cpu" else exclusive.find(table, inputs.payload.records)
            self.costs.sent = table.sizes(table.owners)
            progress.step("copying the variables", self.costs.sent.total())
            # What is lent must wait in the file, to be refilled from it.
            inputs.write(self._file, lambda memory: not self.lends or memory.device == "cpu")
            budget = plan.options.cache * (capacity.host_memory() + self._cache.size)
            cached = self._cache.offer(table, int(budget))
            table.digests |= {index: block.digest for index, block in cached.items()}
        self._remember(inputs.payload)
        self.costs.variables = list(table.variables)
        self.costs.objects = len(inputs.payload.records) + len(table.plain.objects)
        log.debug("Sending %s, in %d objects.", self.costs.variables, self.costs.objects)
        return replace(
            job,
            payload=inputs.payload,
            bindings=inputs.bindings,
            differing=table.resolver.differing,
            reached=inputs.libraries,
            residents=list(worker.stand_ins),
            cached=cached,
            exclusive=freeable,
            save_every=plan.options.save_every,
            lent=self.lends,
        )

    def _find_room(self, worker: PooledWorker) -> None:
        """Decide whether to lend, or refuse a cell whose copies cannot fit."""
        plan, table, inputs = self._plan, self._table, self._inputs
        lend, on_cpu = plan.options.lend, plan.mode == "cpu"
        capacity.prepare_card(table)
        self.lends = not on_cpu and bool(
            lend or plan.needs_loan or capacity.must_lend(table, lend, worker.has_context)
        )
        if self.lends:
            inputs.gather_dropped(plan.cells[0])
        capacity.check_host(table, inputs.payload, self.lends or on_cpu, self._cache.size)

    def _lend(self, worker: PooledWorker, cleanup: ExitStack) -> None:
        loan = Loan(self._table, self._payload.blobs, self._file)
        self.proxies.lent = set(loan.blobs)
        cleanup.callback(self._end_loan, loan)
        loan.lend()
        sizes = {index: blob.size for index, blob in loan.blobs.items()}
        capacity.check_loan(self._table, sizes, loan.freed, worker.has_context)
        if self._plan.options.lend is None:
            self.warnings.append(note("lent-unasked", size=size(sum(sizes.values()))))

    def _end_loan(self, loan: Loan) -> None:
        if not loan.refill():
            self._pool.retire()  # Its context takes memory too.
            if not loan.refill():
                self.warnings.append(loan.rescue())
                outcome = self._transaction.outcome
                outcome.payload = None
                outcome.problem = "the kernel's tensors could not return to the GPU"

    def _fetch(self, asked: FetchVariable) -> Fetched:
        fetched = self._inputs.fetch(asked.name, self._file)
        self._remember(fetched.payload)
        return fetched

    def _remember(self, sent: Payload) -> None:
        if user_threads():  # One of them may change an object while the worker changes its copy.
            self._transaction.detector.remember(sent.records)

    def _finish(self) -> None:
        outcome, plan = self._transaction.outcome, self._plan
        may_replay = outcome.ending != "ok" or plan.mode != "run"
        if self._monitor.began and may_replay and not plan.from_nothing:
            self.digest = self._inputs.digest()
        self.notes += self._table.take_notes()
        self.notes += outcome.notes
        self.notes += self.proxies.stale(outcome.payload.updates if outcome.payload else ())
        self.used_in_kernel = self.proxies.not_rolled_back()
        self._transaction.rebound.update(self.proxies.close())
        del self.proxies, self._inputs  # They hold the user's objects, and a traceback may hold us.


def _shell_options(shell: Any) -> ShellOptions:
    """What the worker's shell needs to behave like this one."""
    traits = {trait: getattr(shell, trait) for trait in ("colors", "automagic")}
    mode, formats = shell.InteractiveTB.mode, list(shell.display_formatter.active_types)
    numbers = python_for_worker.cell_numbers(shell)
    return ShellOptions(traits, mode, shell.compile.flags, numbers, formats, finished(shell))
