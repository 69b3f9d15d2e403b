"""The template and the one warm worker."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ipycudaguard.process.supervisor import Template, Worker
from ipycudaguard.process.template import Order
from ipycudaguard.session.libraries import Comparison
from ipycudaguard.session.options import Options
from ipycudaguard.state import settings
from ipycudaguard.state.provenance import is_own
from ipycudaguard.state.watch import Watch

# Native libraries read these once, so a change needs a new process.
_READ_ONCE = ("CUDA_", "CUBLAS_", "CUDNN_", "NCCL_", "PYTORCH_", "TORCH_", "HIP_", "ROCR_")
# More new modules than this are worth teaching to the template, at the price of a new worker.
_HEAVY_IMPORT = 150


class Birth(NamedTuple):
    """What a worker is given at its start, and cannot change."""

    blocking: bool
    fork: bool
    memfd: bool
    tool: tuple[list[str], dict[str, str]] | None
    environment: dict[str, str]


class Hand:
    """A worker, and what the kernel knows about it."""

    def __init__(self, worker: Worker, watch: Watch, birth: Birth) -> None:
        self.worker, self.birth = worker, birth
        self.comparison = Comparison(watch, worker.channel)
        self.modules = set(worker.order.modules)
        self.has_context = False
        self.cells = 0
        self._owes_reply = False

    def warm(self, cuda: bool) -> None:
        """Have the worker prepare itself, without waiting for it."""
        self.worker.channel.send("call", "warm", (self.worker.order.modules[:], cuda))
        self._owes_reply, self.has_context = True, cuda

    def greet(self) -> None:
        """Wait until the worker is ready, and compare its libraries with the kernel's."""
        self.worker.await_birth()
        if self._owes_reply:
            self.worker.channel.reply()
            self._owes_reply = False
        self.comparison.compare_libraries()


class Pool:
    def __init__(self, looks: dict[str, Any]) -> None:
        self.looks, self.watch = looks, Watch()
        self.template: Template | None = None
        self.hand: Hand | None = None

    def acquire(
        self, options: Options, tool: tuple[list[str], dict[str, str]] | None = None
    ) -> Hand:
        """The warm worker if it suits, else a new one. `tool` is a command to start it under."""
        environment = {k: v for k, v in os.environ.items() if k.startswith(_READ_ONCE)}
        birth = Birth(options.blocking, options.fork, options.memfd, tool, environment)
        modules = self.watch.modules()
        if self.hand:
            new = modules.keys() - self.hand.modules
            self.hand.modules |= new
            unknown = [name for name in new if not is_own(name)]
            stale = options.fork and len(unknown) > _HEAVY_IMPORT
            if stale or self.hand.birth != birth or not self.hand.worker.is_alive():
                self.retire()
        if self.hand is None:
            if self.template is None or not self.template.is_alive():
                self.close()
                self.template = Template()
            launcher, extra = tool or (None if options.fork else [], {})
            order = Order(
                settings.capture(settings.EARLY),
                [name for name in modules if not is_own(name)],
                {settings.BLOCKING: str(int(options.blocking))} | extra,
                self.looks,
                launcher,
            )
            self.hand = Hand(Worker(self.template, order, options.memfd), self.watch, birth)
            self.hand.modules.update(modules)
        return self.hand

    def retire(self) -> int | None:
        """End the worker, and return its exit status."""
        hand, self.hand = self.hand, None
        if hand is None:
            return None
        try:
            return hand.worker.end()
        finally:
            hand.worker.close()

    def close(self) -> None:
        self.retire()
        if self.template:
            self.template.close()
            self.template = None
