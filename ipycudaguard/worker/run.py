"""One job in the worker: load the state, run the cell, and pack what it changed."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from ipycudaguard.diagnose import errors
from ipycudaguard.diagnose.exceptions import summary
from ipycudaguard.diagnose.guard import checking, find_report
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.threads import showing_thread_faults
from ipycudaguard.report import Report
from ipycudaguard.state import patches, settings
from ipycudaguard.state.kinds import Inline
from ipycudaguard.state.lost import LOST, WAY_OUT, Lost
from ipycudaguard.state.provenance import COMPILER_GLOBALS
from ipycudaguard.state.replica import no_collection
from ipycudaguard.state.watch import MISSING
from ipycudaguard.worker import tracebacks
from ipycudaguard.worker.backlog import Backlog
from ipycudaguard.worker.copies import Copies
from ipycudaguard.worker.messages import Cell, Job, Outcome
from ipycudaguard.worker.mirror import Mirror
from ipycudaguard.worker.shell import WorkerShell

_ERROR = "the error"
# Errors that a plain cell may not have had, by their text.
_WORKER_ERRORS = {
    "'_OpNamespace'": "The worker has the notebook's `torch.library.custom_op`s, but no operator "
    "that a `Library` or an extension registered in a plain cell. Register it in an importable "
    "module, or use `%%cudaguard --inline`.",
    "busy or unavailable": "If the GPU is in exclusive mode, it admits no worker beside the "
    "kernel. `%%cudaguard --inline` needs none.",
    "CUDA out of memory": "The kernel's copies share the GPU with the worker's. `%%cudaguard "
    "--lend` frees them for the cell, and `%%cudaguard --inline` makes no copies.",
}
_NOT_VARIABLES = ("__warningregistry__", "__builtins__", *COMPILER_GLOBALS)


class Run:
    def __init__(self, job: Job, shell: WorkerShell, mirror: Mirror, copies: Copies) -> None:
        self.job, self.shell, self.mirror, self.copies = job, shell, mirror, copies
        self.namespace = shell.user_ns
        self._link, self._arenas = copies.link, (copies.outbound, copies.inbound)
        self._backlog: Backlog | None = None
        self.outcome = Outcome("ok")
        self._stock = dict(self.namespace)
        self._settings: dict[str, int] = {}
        self._early: dict[str, Any] = {}
        self._modules: set[str] = set()
        self._threads = set(threading.enumerate())

    def perform(self) -> Outcome:
        outcome = self.outcome
        try:
            with self._progress(), no_collection():
                self._load()
        except Exception as error:
            return Outcome("unloaded", problem=summary(error), reusable=False)
        self.copies.link.call("started")
        raised = self._execute()
        torch = sys.modules["torch"]
        outcome.used_cuda = torch.cuda.is_initialized()
        if outcome.reusable and self.job.commits:
            self.copies.link.call("finished")
            try:
                with self._progress(), no_collection():
                    self._pack(raised)
            except Exception as error:
                outcome.parcel, outcome.problem = None, summary(error)
        outcome.notes += self.copies.sentences()
        # After a rollback the worker would remember imports and registrations that never happened.
        committed = outcome.parcel and not outcome.report
        outcome.reusable = bool(committed and not self._left_threads())
        return outcome

    @property
    def cleans_up_first(self) -> bool:
        """Whether to let go of the copies before `deliver`, so that few bytes are held twice."""
        parcel = self.outcome.parcel
        if not (parcel and self.outcome.reusable and self._backlog and self._backlog.is_large):
            return False
        # What stays behind may run code as it goes, as a generator runs its `finally`.
        return all(kind != LOST.name for kind, _, _ in parcel.records.values())

    def deliver(self) -> None:
        """Write the bytes that `perform` has held back."""
        outcome, backlog, self._backlog = self.outcome, self._backlog, None
        try:
            if backlog and outcome.parcel:
                with self._progress():
                    backlog.write()
        except Exception as error:
            outcome.parcel, outcome.problem, outcome.reusable = None, summary(error), False

    def clean_up(self) -> None:
        """Leave the worker as it was before the job, holding nothing of the notebook's."""
        self.mirror.restore()
        self.copies.atlas.unanchor()
        self.namespace.clear()
        self.namespace.update(self._stock)
        self.shell.results.clear()
        self.shell.InteractiveTB.tb = None
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if (compiler := sys.modules.get("torch._dynamo")) and _has_compiled(compiler):
            compiler.reset()  # its caches hold the cell's modules and tensors
        self.copies.release()

    def _load(self) -> None:
        job, copies = self.job, self.copies
        if job.mode == "cpu":
            make = sys.modules["torch"].UntypedStorage
            copies.makers["torch.storage"] = lambda size, device: make(size, device="cpu")
            job.bindings.settings.pop("the current CUDA device", None)
        copies.atlas.differing = job.differing
        values, built = copies.unpack(job.parcel, copies.outbound)
        job.parcel.records.clear()
        copies.bound.update(self._stock)
        copies.bind({name: values[at] for name, at in job.bindings.variables.items()})
        copies.mark(built)
        copies.patch = self.mirror.patch
        self.outcome.notes += self.mirror.patch(job.bindings.slot_values(values))
        settings.apply(settings.LATE, job.bindings.setting_values(values))
        copies.bind(
            {name: Lost("a variable that is only deleted") for name in job.bindings.deleted}
        )
        self._settings = self._digest(settings.frozen(settings.LATE))
        self._early, self._modules = settings.capture(settings.EARLY), set(sys.modules)

    def _digest(self, values: dict[str, Any]) -> dict[str, int]:
        return {name: self.copies.digest(value) for name, value in values.items()}

    def _execute(self) -> BaseException | None:
        error = None
        for position, cell in enumerate(self.job.cells):
            if position:
                self.copies.link.call("next_cell", position)
            error = self._execute_cell(cell)
            if self.outcome.report or isinstance(error, KeyboardInterrupt):
                break
        self.outcome.imports = [name for name in list(sys.modules) if name not in self._modules]
        if error and not self.outcome.report:
            self.outcome.ending = "error"
            self.outcome.traceback = self.shell.format_traceback(error)
            said = self.outcome.traceback[-1]
            self.outcome.notes += [note for sign, note in _WORKER_ERRORS.items() if sign in said]
        return error

    def _execute_cell(self, cell: Cell) -> BaseException | None:
        job, outcome, scope = self.job, self.outcome, Scope(self.namespace, cell.filename)
        trace = None
        with contextlib.ExitStack() as stack:
            if job.mode == "cpu":
                from ipycudaguard.diagnose.cpu import on_cpu

                stack.enter_context(on_cpu())
            if job.checks:
                # Launches block here, so a wait that is saved would save nothing.
                stack.enter_context(checking(scope, remembers=False))
                stack.enter_context(showing_thread_faults(self._send_thread_fault))
            if job.mode == "trace":
                from ipycudaguard.diagnose.trace import tracing

                trace = stack.enter_context(tracing(scope, job.stop_before))
            error = self.shell.execute(cell)
            sys.settrace(None)  # a debugger's "next" must not walk into our code
        sticky = errors.context_error()
        ctypes.CDLL(None).fflush(None)
        report = (error and find_report(error)) or self.shell.inner_fault
        if sticky:
            outcome.reusable = False
            report = errors.explain_device_error(error or sticky, scope)
        elif not report and isinstance(error, Exception) and job.mode != "run":
            report = None if cell.may_raise else errors.explain_error(error, scope)
        if report:
            outcome.ending, outcome.report = "fault", report
            if trace:
                trace.annotate(report)
                outcome.failed_launch = trace.failed_launch if sticky else None
        if not sticky:
            outcome.epilogue = self.shell.finish()
        return None if report else error

    def _send_thread_fault(self, report: Report) -> None:
        self._link.call("thread_fault", report)

    def _pack(self, error: BaseException | None) -> None:
        copies, outcome, bindings = self.copies, self.outcome, self.outcome.bindings
        wanted = patches.targets(self.job.cells[-1].source)
        assigned = list(patches.assigned(wanted, self.namespace, copies.atlas))
        slots = self.mirror.changes([p for p, inside in assigned if not inside], copies.atlas)
        updated, outcome.replaced = copies.changes(list(copies.signatures))
        gone = {id(copies.table.objects[index]) for index in outcome.replaced}
        roots: list[tuple[str, Any]] = []

        def add(label: str, value: Any) -> int:
            roots.append((label, value))
            return len(roots) - 1

        for name, value in list(self.namespace.items()):
            rebound = copies.bound.get(name, MISSING) is not value or id(value) in gone
            if rebound and not name.startswith(_NOT_VARIABLES):
                bindings.variables[name] = add(name, value)
        bindings.deleted = [name for name in copies.bound if name not in self.namespace]
        for path, value in slots.items():
            bindings.slots[path] = None if value is MISSING else add(".".join(path), value)
        for path, inside in assigned:
            if inside:
                add(".".join(path), patches.read(path))
        late = settings.frozen(settings.LATE)
        for name, digest in self._digest(late).items():
            if digest != self._settings.get(name):
                bindings.settings[name] = add(name, late[name])
        early = settings.capture(settings.EARLY)
        outcome.early = {name: value for name, value in early.items() if value != self._early[name]}
        outcome.results = [add("_", result) for result in self.shell.results]
        if error:
            outcome.error = add(_ERROR, Inline((error, tracebacks.frames(error, self.namespace))))
        walk, parcel = copies.outline(roots, updated)
        outcome.parcel, parcel.records = parcel, walk.records
        self._backlog = backlog = Backlog(parcel, copies.inbound)
        unsent = [i for i in copies.owners if i not in parcel.records and i in copies.signatures]
        copies.owners |= walk.owners
        for index in walk.owners:
            backlog.add(copies, index)
        parcel.updates[:0] = [index for index in unsent if backlog.add(copies, index)]
        self._note_losses()

    def _note_losses(self) -> None:
        """One line for each variable that leaves something behind."""
        assert self.outcome.parcel
        table = self.copies.table
        losses: dict[str, tuple[int, str]] = {}
        for index, (kind, args, _) in self.outcome.parcel.records.items():
            if kind == LOST.name and not args[1] and (root := table.root(index)) != _ERROR:
                losses.setdefault(root, (index, args[0]))
        for index, what in losses.values():
            path = table.path(index)
            subject = f"`{path}`" if table.parents[index] == path else f"Part of `{path}`"
            self.outcome.losses.append(f"{subject} ({what}) could not leave the worker. {WAY_OUT}")

    def _left_threads(self) -> bool:
        """Whether the cell's own code still runs, on copies that are about to go."""
        frames = sys._current_frames()
        busy = [
            thread.name
            for thread in set(threading.enumerate()) - self._threads
            if any(
                frame.f_globals is self.namespace
                for frame, _ in traceback.walk_stack(frames.get(thread.ident or 0) or None)
            )
            and thread.ident in frames
        ]
        self.outcome.notes += [
            f"The thread `{name}` ended with the cell. Start it in a plain cell, or use "
            "`%%cudaguard --inline`."
            for name in sorted(busy)
        ]
        return bool(busy)

    @contextlib.contextmanager
    def _progress(self) -> Iterator[None]:
        moved, told = 0, time.monotonic()

        def advance(size: int) -> None:
            nonlocal moved, told
            moved += size
            if time.monotonic() - told > 0.25:
                self._link.call("moved", moved)
                moved, told = 0, time.monotonic()

        for arena in self._arenas:
            arena.on_progress = advance
        try:
            yield
        finally:
            for arena in self._arenas:
                arena.on_progress = lambda size: None


def _has_compiled(compiler: Any) -> bool:
    return bool(compiler.convert_frame.input_codes.seen)
