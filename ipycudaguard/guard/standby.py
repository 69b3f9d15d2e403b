"""Gets a worker ready between cells, once there is a sign that a guarded cell will come.

The work is done on the kernel's own thread, in slices short enough that no cell waits for them.
"""

import os
import time
from collections.abc import Iterator
from typing import Any

from ipycudaguard.compat import probe
from ipycudaguard.guard.block_cache import BlockCache, refill_requests
from ipycudaguard.guard.pool import Pool, PooledWorker
from ipycudaguard.log import log
from ipycudaguard.process.channel import Disconnected
from ipycudaguard.protocol.to_worker import Hello
from ipycudaguard.state.graph.payload import no_collection
from ipycudaguard.state.provenance import is_user_module

# Seconds: the pause after a cell, since another may be queued; between looks; and of one slice.
_PAUSE, _LOOK, _SLICE = 0.05, 0.005, 0.01
_CHUNK = 20

# Each step yields whether it is waiting for another process.
Steps = Iterator[bool]


class Standby:
    def __init__(self, pool: Pool, cache: BlockCache, shell: Any) -> None:
        self._cache = cache
        self._pool, self._loop = pool, getattr(getattr(shell, "kernel", None), "io_loop", None)
        self.is_wanted = False
        self._steps: Steps | None = None
        self._waited = 0

    def resume(self) -> None:
        """Start from the beginning, since a cell may have changed anything."""
        options = self._pool.options
        is_useful = options.fork and not options.inline and not probe.switched_off("standby")
        self._steps = self._prepare() if self.is_wanted and is_useful else None
        if self._steps and self._loop:
            self._loop.add_callback(self._loop.call_later, _PAUSE, self._work, self._steps)

    def stop(self) -> None:
        self.is_wanted, self._steps = False, None

    def _work(self, steps: Steps) -> None:
        # A subshell may run a guarded cell in another thread. It calls `resume` when it is done.
        with self._pool.lock, no_collection():
            if steps is not self._steps or self._pool.is_busy:
                return
            deadline, waits = time.monotonic() + _SLICE, False
            try:
                while not waits and time.monotonic() < deadline:
                    waits = next(steps)
                    self._waited = self._waited + 1 if waits else 0
            except StopIteration:
                return
            except (Exception, Disconnected) as error:  # A guarded cell will meet it, and say so.
                log.debug("The worker could not be prepared.", exc_info=error)
                self.stop()  # Or a template that cannot start would be tried after every cell.
                if not self._pool.kept():
                    self._pool.retire()
                return
        assert self._loop
        self._loop.call_later(min(_LOOK * self._waited, _PAUSE), self._work, steps)

    def _prepare(self) -> Steps:
        pool = self._pool
        # A process that is not reading would make us wait for it to take a long message.
        template = pool.living_template()
        while template.is_alive() and not template.status.read():
            yield True
        if pool.worker and pool.worker.process is None:
            yield from self._examine()
            yield from self._replies(pool.worker)
        if not (worker := pool.stand_by()):
            return
        yield from self._examine()
        if worker.comparison.is_behind:
            worker.tell(Hello())
            yield from self._replies(worker)
            worker.begin_comparing()
        yield from self._replies(worker)
        if not (worker.cells or worker.has_rehearsed):
            worker.rehearse()
            yield from self._replies(worker)
        yield from self._refill(worker)

    def _refill(self, worker: PooledWorker) -> Steps:
        for request in refill_requests(self._cache.missed(), worker.outbound):
            worker.tell(request)
            for piece in request.pieces:
                if piece.end == piece.size:
                    self._cache.refilled(piece.key)
            yield from self._replies(worker)
        os.ftruncate(worker.outbound, 0)

    def _replies(self, worker: PooledWorker) -> Steps:
        while worker is self._pool.worker and not worker.take_replies():
            yield True
        if worker is not self._pool.worker:
            raise Disconnected

    def _examine(self) -> Steps:
        """Take the digests that a guarded cell compares with the worker's."""
        watcher = self._pool.watcher
        for name in watcher.stale():
            # IPython adds names to `builtins` for as long as a cell runs.
            if name != "builtins" and not is_user_module(name):
                watcher.update([name])
                watcher.snapshots[name].digest  # noqa: B018
                yield False
        names = [name for name in watcher.libraries() if name not in watcher.deep_snapshots]
        for start in range(0, len(names), _CHUNK):
            for snapshot in watcher.deep(names[start : start + _CHUNK]).values():
                snapshot.digest  # noqa: B018
            yield False
        watcher.libraries_reached(names)
