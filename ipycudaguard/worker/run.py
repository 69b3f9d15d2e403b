"""One job in the worker: load the state, run the cell, and pack what it changed."""

import contextlib
import threading
import traceback

import torch

from ipycudaguard.compat import cpython, torch_for_worker
from ipycudaguard.compat.imports import after_imports
from ipycudaguard.diagnose.exceptions import shortage, summary
from ipycudaguard.log import log
from ipycudaguard.protocol.to_kernel import CellFinished
from ipycudaguard.protocol.to_worker import Descriptors, DeviceFailed, Job, Outcome
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.payload import no_collection
from ipycudaguard.state.modules.patcher import ModulePatcher
from ipycudaguard.worker.block_cache import KeptBlocks
from ipycudaguard.worker.copies import Copies
from ipycudaguard.worker.execution import Execution
from ipycudaguard.worker.packer import Packer
from ipycudaguard.worker.shell import WorkerShell
from ipycudaguard.worker.snapshots import Snapshots


class JobRun:
    def __init__(
        self, job: Job, shell: WorkerShell, patcher: ModulePatcher, files: Descriptors
    ) -> None:
        self.job, self.shell, self.link, self.outcome = job, shell, shell.link, Outcome("ok")
        self.copies = Copies(shell, patcher, files)
        self._snapshots = Snapshots(self.link, self.copies, job.cells[-1].source)
        self._threads = set(threading.enumerate())
        self._packer: Packer | None = None

    def perform(self, kept: KeptBlocks) -> None:
        """Fill in `outcome`. A step that fails says so there."""
        outcome, table = self.outcome, self.copies.table
        try:
            with no_collection():
                outcome.notes += self.copies.load(self.job, kept)
        except Exception as error:
            outcome.ending = "unloaded"
            return self._give_up(error)
        log.debug("Loaded %d objects. Running in mode %r.", len(table.objects), self.job.mode)
        raised = self._execute()
        try:
            self._packer = self._pack(raised)
        except Exception as error:
            self._give_up(error)
        outcome.notes += table.take_notes()
        # After a rollback the worker would remember imports and registrations that never happened.
        outcome.reusable = bool(self._packer and not outcome.report and not self._left_threads())
        if outcome.reusable:
            kept.propose(self.job, table, outcome)

    def deliver(self) -> None:
        """Write the large blocks of bytes that `perform` has held back."""
        packer, self._packer = self._packer, None
        if packer and self.outcome.reusable and packer.needs_room():
            self.link.end()  # No destructor may reach the kernel.
            self.copies.close()
            self.link.begin()
        try:
            if packer:
                packer.write_blocks()
        except Exception as error:
            self._give_up(error)

    def _execute(self) -> BaseException | None:
        job, copies, outcome = self.job, self.copies, self.outcome
        compiling = torch_for_worker.seconds_compiling()
        copies.release(job.exclusive)
        with contextlib.ExitStack() as stack:
            if job.commits:
                stack.enter_context(after_imports(copies.modules.after_import))
            if job.commits and job.save_every is not None:
                stack.enter_context(self._snapshots.every(job.save_every, job.cells[0].filename))
            raised = Execution(job, self.shell, copies.table, outcome).run()
        if seconds := torch_for_worker.seconds_compiling() - compiling:
            outcome.notes.append(note("compiles-again", seconds=seconds))
        outcome.imports, outcome.used_cuda = copies.new_imports(), torch.cuda.is_initialized()
        return raised

    def _pack(self, raised: BaseException | None) -> Packer | None:
        device_failed = not self.outcome.reusable
        # After a device assert a snapshot is worth more than the host's objects alone.
        if not self.job.commits or (device_failed and self._snapshots.count):
            return None
        if device_failed:
            self.link.call(DeviceFailed(self.outcome))
        self.link.call(CellFinished())
        with no_collection():
            packer = Packer(self.copies, self.copies.detector, self.copies.results, self.outcome)
            packer.pack_result(self.job.cells[-1].source, self.shell.results, raised)
        return packer

    def _give_up(self, error: Exception) -> None:
        log.debug("The job's state could not be moved.", exc_info=error)
        outcome = self.outcome
        outcome.payload, outcome.reusable = None, False
        outcome.problem, outcome.shortage = summary(error), shortage(error)

    def _left_threads(self) -> bool:
        """Whether the cell's own code still runs, on copies that are about to go."""
        frames = cpython.current_frames()
        busy = []
        for thread in set(threading.enumerate()) - self._threads:
            stack = traceback.walk_stack(frames[thread.ident]) if thread.ident in frames else ()
            if any(frame.f_globals is self.shell.user_ns for frame, _ in stack):
                busy.append(thread.name)
        self.outcome.notes += [note("thread-cut-short", name=name) for name in sorted(busy)]
        return bool(busy)
