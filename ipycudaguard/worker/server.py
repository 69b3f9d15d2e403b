"""The worker's main loop: it answers the kernel, and cleans up between cells."""

import contextlib
import gc
import importlib
import logging
import os
import resource
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from ipywidgets import Widget

from ipycudaguard.compat import probe
from ipycudaguard.diagnose.crash import record_crashes
from ipycudaguard.log import log
from ipycudaguard.process.channel import Channel, Disconnected
from ipycudaguard.process.link import KernelLink
from ipycudaguard.protocol.to_kernel import Log
from ipycudaguard.protocol.to_worker import (
    NO_MEMORY,
    CompareModules,
    Descriptors,
    Hello,
    Job,
    KeepBlocks,
    Outcome,
    Refill,
    ShellIdentity,
    UseCards,
    WarmUp,
)
from ipycudaguard.state import effects, reruns, settings
from ipycudaguard.state.graph.reducers import load_kinds
from ipycudaguard.state.modules.comparison import Summaries
from ipycudaguard.state.modules.patcher import ModulePatcher, import_quietly
from ipycudaguard.worker import shell, streams
from ipycudaguard.worker.block_cache import KeptBlocks
from ipycudaguard.worker.run import JobRun

load_kinds("torch")
effects.install()
importlib.import_module("numpy.ma")  # `np.unique` would, in the first report of every worker.
_shell, _patcher = shell.shell(), ModulePatcher()


def prepare() -> None:
    """Do in the template what each worker would otherwise do for itself."""
    _patcher.refresh(deeply=True)


class Server:
    """Handles the kernel's requests. It owns the last job until that has been cleaned up."""

    def __init__(self, link: KernelLink, files: Descriptors) -> None:
        self.link, self.files = link, files
        self.last: JobRun | None = None
        self.cache = KeptBlocks(files.outbound)

    def run(self) -> NoReturn:
        with self.link.channel.serving(
            Hello.handled_by(lambda _: os.getpid()),
            WarmUp.handled_by(self._warm_up),
            UseCards.handled_by(_use_cards),
            CompareModules.handled_by(self._compare),
            KeepBlocks.handled_by(lambda kept: self.cache.keep_only(kept.keys)),
            Refill.handled_by(self.cache.refill),
            Job.handled_by(self._run_job),
        ):
            while True:
                self.link.channel.serve_one()
                if not _patcher.watcher.snapshots:  # No template has prepared this worker.
                    _patcher.refresh()
                # The kernel has its reply, so this delays nobody.
                if self.last and self.last.outcome.reusable:
                    self.last.copies.close()
                    self.last = None
                    self.cache.accept()
                    _patcher.refresh()
                    gc.freeze()

    def _compare(self, request: CompareModules) -> Summaries:
        settings.apply(settings.EARLY, request.early)
        return _patcher.compare(request.question)

    def _warm_up(self, request: WarmUp) -> None:
        """Get ready while the user reads the last report."""
        import_quietly(request.modules)
        _patcher.refresh()
        for device in request.devices:
            with contextlib.suppress(RuntimeError):  # the next cell will meet it, and say so
                torch.cuda.synchronize(device)

    def _run_job(self, job: Job) -> Outcome:
        streams.install()
        _shell.configure(job.shell)
        log.setLevel(job.log_level)
        _shell.call_in_kernel = self._call_in_kernel
        # A widget needs the kernel's comms, and must outlive this process, so it is made there.
        Widget.__new__ = lambda cls, *args, **kwargs: self._call_in_kernel(cls, *args, **kwargs)
        self.link.begin()
        self.last = run = JobRun(job, _shell, _patcher, self.files)
        with contextlib.nullcontext() if job.commits else reruns.replaying(job.folder):
            run.perform(self.cache)
        run.deliver()
        self.link.end()
        if run.outcome.reusable and run.outcome.used_cuda:
            run.copies.close()  # the kernel may need this memory on the card for the results
        run.outcome.unavailable = probe.unavailable
        return run.outcome

    def _call_in_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the first argument with the others."""
        with self.link.turn():
            assert self.last
            return self.last.copies.proxies.forward(None, "call", "", args, kwargs)


def _use_cards(request: UseCards) -> None:
    """The driver reads the variable once. Afterwards the cell sees the notebook's own value."""
    early = settings.capture(settings.EARLY)
    os.environ["CUDA_VISIBLE_DEVICES"] = request.visible
    with contextlib.suppress(RuntimeError):  # The cell will meet the same error, and say so.
        torch.cuda.init()
    settings.apply(settings.EARLY, early)


class _KernelLog(logging.Handler):
    """Sends each record at once, so that a crash loses none."""

    def emit(self, record: logging.LogRecord) -> None:
        if _shell.link.reachable:
            _shell.link.call(Log(record.levelno, self.format(record)))


def serve(descriptors: Sequence[int], identity: Sequence[Any]) -> NoReturn:
    """Answer the kernel until it hangs up. Destructors abort in a dead context, so none runs."""
    try:
        files = Descriptors(*descriptors)  # A spawned worker gets both arguments as JSON lists.
        for fd in files:
            os.set_inheritable(fd, False)
        for fd, number in ((files.stdout, 1), (files.stderr, 2)):
            os.dup2(fd, number)
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of this size takes minutes
        probe.silent = True
        shell.resemble(ShellIdentity(*identity))
        record_crashes(files.crash)
        _shell.link = KernelLink(Channel(files.channel))
        log.handlers, log.propagate = [_KernelLog()], False
        Server(_shell.link, files).run()
    except Disconnected:
        os._exit(0)
    except MemoryError:
        os.write(Descriptors(*descriptors).crash, NO_MEMORY.encode())
    except BaseException:
        traceback.print_exc(file=streams.STDERR)
    os._exit(1)
