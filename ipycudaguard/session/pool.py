"""The template and the one warm worker."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from ipycudaguard.log import log
from ipycudaguard.process.supervisor import Template, Worker
from ipycudaguard.protocol.to_worker import CompareModules, ShellIdentity, StartWorker, WarmUp
from ipycudaguard.session.options import Options
from ipycudaguard.state import settings
from ipycudaguard.state.modules.comparison import Differences, ModuleComparison
from ipycudaguard.state.modules.provenance import is_user_module
from ipycudaguard.state.modules.watcher import ModuleWatcher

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


class PooledWorker(Worker):
    """A worker, with what the kernel knows about it."""

    def __init__(
        self, template: Template, request: StartWorker, config: WorkerConfig, watcher: ModuleWatcher
    ) -> None:
        super().__init__(template, request, config.memfd)
        self.config, self._libraries = config, request.modules
        self.comparison = ModuleComparison(watcher, self._compare)
        self.modules = set(watcher.modules())
        self.has_context, self.cells = False, 0
        self._warming: Callable[[], None] | None = None

    def warm_up(self, cuda: bool) -> None:
        """Have the worker prepare itself, without waiting for it."""
        self._warming, self.has_context = self.channel.post(WarmUp(self._libraries, cuda)), cuda

    def await_ready(self) -> None:
        self.await_start()
        if self._warming:
            self._warming()
            self._warming = None
        self.comparison.compare_libraries()

    def _compare(self, digests: dict[str, int], files: dict[str, str]) -> Differences:
        return self.channel.call(CompareModules(settings.capture(settings.EARLY), digests, files))


class Pool:
    def __init__(self, shell: ShellIdentity) -> None:
        self.shell, self.watcher = shell, ModuleWatcher()
        self.template: Template | None = None
        self.worker: PooledWorker | None = None

    def acquire(self, options: Options, tool: Tool | None = None) -> PooledWorker:
        """The warm worker if it suits, else a new one."""
        environment = {k: v for k, v in os.environ.items() if k.startswith(_READ_ONCE)}
        config = WorkerConfig(options.blocking, options.fork, options.memfd, tool, environment)
        modules = self.watcher.modules()
        if worker := self.worker:
            new = modules.keys() - worker.modules
            worker.modules |= new
            stale = options.fork and sum(not is_user_module(name) for name in new) > _HEAVY_IMPORT
            if not stale and worker.config == config and worker.is_alive():
                return worker
            self.retire()
        if self.template is None or not self.template.is_alive():
            self.close()
            self.template = Template()
        launcher, extra = tool or (None if options.fork else [], {})
        extra = {settings.BLOCKING: str(int(options.blocking))} | extra
        early = settings.capture(settings.EARLY)
        libraries = [name for name in modules if not is_user_module(name)]
        log.debug("Starting a worker with %d modules, under %s.", len(libraries), launcher)
        request = StartWorker(early, libraries, extra, self.shell, launcher)
        self.worker = PooledWorker(self.template, request, config, self.watcher)
        return self.worker

    def retire(self) -> int | None:
        """End the worker, and return its exit status."""
        worker, self.worker = self.worker, None
        if worker is None:
            return None
        with contextlib.closing(worker):
            log.debug("The worker ended with status %s.", status := worker.end())
            return status

    def close(self) -> None:
        self.retire()
        if self.template:
            self.template.close()
            self.template = None
