"""The worker's copy of the notebook's state, which lasts for one job."""

import contextlib
import gc
import os
import sys
import time
import weakref
from typing import Any

import torch

from ipycudaguard import extensions
from ipycudaguard.compat import torch_for_worker, torch_settings
from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.exceptions import forget_last_error
from ipycudaguard.protocol.to_kernel import BytesMoved, FetchVariable
from ipycudaguard.protocol.to_worker import Descriptors, Job
from ipycudaguard.proxy.client import ProxyClient
from ipycudaguard.proxy.tables import WorkerTable
from ipycudaguard.state import settings
from ipycudaguard.state.graph import finalizers
from ipycudaguard.state.graph.changes import ChangeDetector
from ipycudaguard.state.graph.exclusive import ReleasedCopies
from ipycudaguard.state.graph.lost import LOST, Lost
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.modules.patcher import ModulePatcher
from ipycudaguard.state.modules.resolver import Resolver, specials
from ipycudaguard.worker import residents
from ipycudaguard.worker.block_cache import KeptBlocks
from ipycudaguard.worker.shell import WorkerShell


class Copies:
    """Loads the variables, modules and settings, and remembers how they stood before the cell."""

    def __init__(self, shell: WorkerShell, patcher: ModulePatcher, files: Descriptors) -> None:
        self._shell, self._stock = shell, dict(shell.user_ns)
        self.table = WorkerTable(Resolver(patcher.watcher, specials(shell)))
        self.detector = ChangeDetector(self.table)
        self.released = ReleasedCopies(self.detector, ())
        self._moved, self._reported = 0, time.monotonic()
        outbound = BlobFile(os.dup(files.outbound), on_progress=self._report_progress)
        self.results = BlobFile(os.dup(files.inbound), on_progress=self._report_progress)
        self.proxies = ProxyClient(self.detector, shell.link, outbound, self.results)
        self._early: dict[str, Any] = {}
        self._late: dict[str, int] = {}
        self._imported: set[str] = set()
        self._cleanup = cleanup = contextlib.ExitStack()
        cleanup.callback(outbound.close)
        cleanup.callback(self._free_objects)
        cleanup.callback(self._reset_shell)
        cleanup.callback(extensions.replace, {})
        cleanup.callback(self.table.resolver.unanchor)
        self.modules = cleanup.enter_context(patcher.for_job())

    def load(self, job: Job, kept: KeptBlocks) -> list[str]:
        """Returns a note for each of the kernel's edits to a module that would not go in."""
        table, bindings, bind = self.table, job.bindings, self.proxies.bind
        if not job.from_nothing:
            self._cleanup.enter_context(wrapped_method(self._shell, "fetch", self._fetch))
        if job.mode == "cpu":
            table.makers["torch.storage"] = lambda n, *_: torch.UntypedStorage(n, device="cpu")
            bindings.settings.pop(torch_settings.CURRENT_DEVICE, None)
        table.resolver.differing = job.differing
        residents.keep_only(job.residents)
        table.makers[LOST.name] = residents.find
        kept.supply(job, table)
        values, built = self.proxies.unpack(job.payload)
        table.variables.update(self._stock)
        bind({name: values[at] for name, at in bindings.variables.items()})
        late = bindings.setting_values(values)
        # The marks depend on the user's own reducers, and on the variables that pickle hooks read.
        settings.apply(settings.LATE, {n: late.pop(n) for n in settings.REDUCING if n in late})
        self.detector.mark(built)
        notes = self.modules.apply(bindings.edit_values(values, patches=True))
        # A library's setter does nothing if its own table has the new value already.
        settings.apply(settings.LATE, late)
        notes += self.modules.apply(bindings.edit_values(values, patches=False))
        self.modules.begin(job.reached)
        bind({name: Lost("a variable that is only deleted") for name in bindings.deleted})
        self._late = {n: self.detector.digest(v) for n, v in settings.frozen(settings.LATE).items()}
        self._early, self._imported = settings.capture(settings.EARLY), set(sys.modules)
        return notes

    def release(self, exclusive: list[int]) -> None:
        self.released = ReleasedCopies(self.detector, exclusive)

    def new_imports(self) -> list[str]:
        return [name for name in list(sys.modules) if name not in self._imported]

    def changed_settings(self, but: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The early ones, and the late ones frozen."""
        late = settings.frozen({n: row for n, row in settings.LATE.items() if n not in but})
        return (
            {n: v for n, v in settings.capture(settings.EARLY).items() if v != self._early[n]},
            {n: v for n, v in late.items() if self.detector.digest(v) != self._late.get(n)},
        )

    def close(self) -> None:
        """Leave the worker as it was before the job, holding nothing of the notebook's."""
        self._cleanup.close()

    def _fetch(self, usual: object, name: str) -> bool:
        """Bring a variable that no code named. Returns whether the notebook has it."""
        link, namespace = self._shell.link, self.table.namespace
        if name in self.table.variables or not link.reachable:
            return False
        with link.turn():
            payload, bindings, differing = link.call(FetchVariable(name))
            self.table.resolver.differing |= differing
            values = self.proxies.receive(payload)
            self.modules.apply(bindings.edit_values(values, patches=True))
            arrived = bindings.variables.items()
            self.proxies.bind({n: values[at] for n, at in arrived if n not in namespace})
        return name in namespace

    def _report_progress(self, size: int) -> None:
        self._moved += size
        if time.monotonic() - self._reported > 0.25:
            self._shell.link.call(BytesMoved(self._moved))
            self._moved, self._reported = 0, time.monotonic()

    def _reset_shell(self) -> None:
        self._shell.user_ns.clear()
        self._shell.user_ns.update(self._stock)
        self._shell.results.clear()
        last_fault.forget()
        self._shell.InteractiveTB.tb = None
        forget_last_error()
        torch_for_worker.forget_compiled_code()  # its caches hold the cell's modules and tensors

    def _free_objects(self) -> None:
        """Their originals live on, so no finalizer may run for them."""
        self.release([])
        self.detector.clear()
        objects = self.table.objects.values()
        for finalizer in [value for value in objects if type(value) is weakref.finalize]:
            finalizer.detach()
        with finalizers.suppressed(objects, for_good_in="__main__"):
            self.table.clear()
            gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
