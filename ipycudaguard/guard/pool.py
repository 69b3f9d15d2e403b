"""The template and the one warm worker."""

import contextlib
import functools
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from ipycudaguard.diagnose import health
from ipycudaguard.guard.progress import Progress
from ipycudaguard.introspection import qualified
from ipycudaguard.kernel.options import Options
from ipycudaguard.log import log
from ipycudaguard.process import family
from ipycudaguard.process.channel import Disconnected
from ipycudaguard.process.supervisor import Template, Worker
from ipycudaguard.protocol.request import Request
from ipycudaguard.protocol.to_worker import (
    CompareModules,
    ShellIdentity,
    StartWorker,
    UseCards,
    WarmUp,
)
from ipycudaguard.report import wording
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.state import settings
from ipycudaguard.state.graph import lost
from ipycudaguard.state.modules.comparison import ModuleComparison, Question, Received, Summaries
from ipycudaguard.state.modules.watcher import ModuleWatcher
from ipycudaguard.state.provenance import is_user_module

# Native libraries read these once, so a change needs a new process.
_READ_ONCE = ("CUDA_", "CUBLAS_", "CUDNN_", "NCCL_", "PYTORCH_", "TORCH_", "HIP_", "ROCR_")
# More new modules than this are worth teaching to the template, at the price of a new worker.
_HEAVY_IMPORT = 150

Tool = tuple[list[str], dict[str, str]]  # a command to start a worker under, and its environment


class WorkerConfig(NamedTuple):
    """What a worker is given at its start, and cannot change."""

    blocking: bool
    fork: bool
    memfd: bool
    tool: Tool | None
    environment: dict[str, str]
    cards: str | None


class PooledWorker(Worker):
    """A worker, with what the kernel knows about it."""

    def __init__(self, pool: "Pool", request: StartWorker, config: WorkerConfig) -> None:
        super().__init__(pool.living_template(), request, config.memfd)
        self.config, self._libraries = config, request.modules
        self.comparison = ModuleComparison(pool.watcher, self._compare, pool.received)
        self.modules = set(pool.watcher.modules())
        self.has_context, self.cells, self.start_timeout = False, 0, 0.0
        self.has_rehearsed = False
        # By their tokens, the kernel's stand-ins for the objects that this worker keeps.
        self.stand_ins = weakref.WeakValueDictionary[str, lost.Lost]()
        self._preparing: list[Callable[[], object]] = []
        if config.cards:
            self.tell(UseCards(config.cards))

    def close(self) -> None:
        """It is in a reference cycle, so its large parts would wait for a full collection."""
        super().close()
        self.modules = set()
        self.comparison.forget()

    def warm_up(self, devices: list[int]) -> None:
        """Have the worker prepare itself, without waiting for it."""
        self.tell(WarmUp(self._libraries, devices))
        self.has_context = bool(devices)

    def tell(self, request: Request[Any]) -> None:
        """Send a request whose reply says only that it is done. The next cell waits for that."""
        self._preparing.append(self.channel.post(request))

    def rehearse(self) -> None:
        """A fork copies each page at its first look at the libraries' state, so let it look now."""
        self.has_rehearsed = True
        self._preparing.append(self.comparison.compare_all_deeply())

    def begin_comparing(self) -> None:
        self._preparing.append(self.comparison.compare_libraries())

    def take_replies(self) -> bool:
        """Take those that have come, without waiting. Returns whether none is outstanding."""
        while self.process is None or self._preparing:
            if not self.has_replied():
                return False
            self._take_reply()
        return True

    @property
    def doing(self) -> str:
        """What a worker that is not ready is busy with."""
        said = self.template.status.read() or "starting Python"
        return "importing the kernel's libraries" if said == "waiting" else said

    def await_ready(self, progress: Progress | None = None) -> None:
        """Raises GuardRefused if that takes too long. The worker can then be awaited again."""
        deadline = time.monotonic() + (self.start_timeout or math.inf)

        def check() -> None:
            if progress and self.cells == 0:
                progress.step(f"starting the worker: {self.doing}")
            if time.monotonic() > deadline:
                raise GuardRefused(note("slow-start", seconds=self.start_timeout, doing=self.doing))

        self.while_waiting = check
        try:
            self._await_replies()
            self.begin_comparing()
            self._await_replies()
        finally:
            self.while_waiting = None

    def _await_replies(self) -> None:
        while self.process is None or self._preparing:
            self._take_reply()

    def _take_reply(self) -> None:
        if self.process is None:
            self.await_start()
        else:
            self._preparing[0]()  # If the wait is cut short, the reply is still to come.
            del self._preparing[0]

    def _compare(self, question: Question) -> Callable[[], Summaries]:
        return self.channel.post(CompareModules(settings.capture(settings.EARLY), question))


class Pool:
    def __init__(self, shell: Any) -> None:
        sections = [name for name in shell.config if name.endswith("App")]
        self.shell = ShellIdentity(qualified(type(shell)), sections, hasattr(shell, "kernel"))
        self.watcher, self.received = ModuleWatcher(), Received()
        self.template: Template | None = None
        self.worker: PooledWorker | None = None
        # The options that the next guarded cell is likely to have.
        self.options = Options()
        # How often a run has taken a worker, and what the user must be told of an old one.
        self.uses = 0
        self.notes: list[str] = []
        # A timer's thread may end a worker that no run has taken.
        self.lock = threading.RLock()

    def acquire(
        self, options: Options, tool: Tool | None = None, launches: bool = False
    ) -> PooledWorker:
        """The warm worker if it suits, else a new one. `launches` means forks that use CUDA."""
        with self.lock:
            self.uses += 1
            config, worker = _config(options, tool), self.worker
            if worker and worker.is_alive() and worker.config != config and (kept := self.kept()):
                self.notes.append(note("worker-replaced", names=wording.names(kept)))
            worker = self._suitable(config, launches)
            if launches and worker.has_context:
                self.notes.append(note("worker-cannot-launch", names=wording.names(self.kept())))
            worker.start_timeout = 0 if tool else options.start_timeout  # A tool takes minutes.
            return worker

    def replace_worker(self, options: Options) -> None:
        """Start the next worker now, so that it is ready when the user has mended the cell."""
        if self.worker is None and self.template:
            with contextlib.suppress(Disconnected, OSError):
                self.acquire(options).warm_up(health.devices())

    def stand_by(self) -> PooledWorker | None:
        """Like `acquire` for a cell like the last, unless that would lose what a worker keeps."""
        last = self.worker and self.worker.config
        config = _config(self.options, None)
        if last and self.worker and self.worker.is_alive():
            config = config._replace(blocking=last.blocking)
            if config != last and self.kept():
                return None
        return self._suitable(config, launches=False)

    def _suitable(self, config: WorkerConfig, launches: bool) -> PooledWorker:
        modules = self.watcher.modules()
        if (worker := self.worker) and worker.config == config and worker.is_alive():
            if worker.process is None and not (launches and worker.has_context):
                return worker  # The template is busy, and learns of the new modules afterwards.
            new = modules.keys() - worker.modules
            worker.modules |= new
            stale = config.fork and sum(not is_user_module(name) for name in new) > _HEAVY_IMPORT
            # A cell can fork for the GPU wherever a plain one could, and where it says so.
            touched = (launches and worker.cells > 0) or (
                worker.has_context and (launches or not health.has_context())
            )
            if not (stale or touched) or self.kept():
                return worker
        self.retire()
        launcher, extra = config.tool or (None if config.fork else [], {})
        extra = dict.fromkeys(settings.BLOCKING, str(int(config.blocking))) | extra
        early = settings.capture(settings.EARLY)
        libraries = [name for name in modules if not is_user_module(name)]
        log.debug("Starting a worker with %d modules, under %s.", len(libraries), launcher)
        request = StartWorker(early, libraries, extra, self.shell, launcher)
        self.worker = PooledWorker(self, request, config)
        return self.worker

    def living_template(self) -> Template:
        if self.template is None or not self.template.is_alive():
            self.close()
            self.template = Template()
        return self.template

    @property
    def has_context(self) -> bool:
        return bool(self.worker and self.worker.has_context)

    @property
    def is_busy(self) -> bool:
        return bool(self.worker and self.worker.is_busy)

    def kept(self) -> list[str]:
        """The names of the objects and the processes that would end with the worker."""
        if not (self.worker and self.worker.process and self.worker.is_alive()):
            return []
        names = list(map(lost.path_of, self.worker.stand_ins.values()))
        with contextlib.suppress(psutil.Error):
            commands = family.commands(self.worker.process)
            tops = (process for process in commands if process.parent() not in commands)
            names += [commands[process][:80] for process in tops if commands[process]]
        return list(dict.fromkeys(names))

    def give_up_context(self) -> bool:
        """End a waiting worker that has a context and keeps nothing. Returns whether it did."""
        with self.lock:
            if self.is_busy or not self.has_context or self.kept():
                return False
            self.retire()
            return True

    def retire(self) -> int | None:
        """End the worker, and return its exit status."""
        with self.lock:
            worker, self.worker = self.worker, None
            if worker is None:
                return None
            with contextlib.closing(worker):
                # One that was started ahead of its cell is not known by its process id yet.
                if worker.process is None and worker.has_replied():
                    with contextlib.suppress(Disconnected):
                        worker.await_start()
                log.debug("The worker ended with status %s.", status := worker.end())
                return status

    def close(self) -> None:
        self.retire()
        self.received.clear()
        if self.template:
            self.template.close()
            self.template = None


def _config(options: Options, tool: Tool | None) -> WorkerConfig:
    environment = {k: v for k, v in os.environ.items() if k.startswith(_READ_ONCE)}
    cards = _visible_cards()
    return WorkerConfig(options.blocking, options.fork, options.memfd, tool, environment, cards)


def _visible_cards() -> str | None:
    """The kernel's cards, if the notebook has set CUDA_VISIBLE_DEVICES, perhaps too late for it."""
    name = "CUDA_VISIBLE_DEVICES"
    if not health.has_context() or os.environ.get(name) == _environment_at_start().get(name):
        return None
    torch = sys.modules["torch"]
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    # A slice of a card has an identifier of another form, and so has a card under ROCm.
    if torch.version.hip or any("MIG" in card.name for card in cards):
        return None
    return ",".join(f"GPU-{card.uuid}" for card in cards)


@functools.cache
def _environment_at_start() -> dict[str, str]:
    return psutil.Process().environ()
