"""Ends a waiting worker, whose CUDA context takes memory from the kernel's plain cells."""

import threading

from ipycudaguard.diagnose.memory import statistics
from ipycudaguard.guard.pool import Pool
from ipycudaguard.report.messages import note


class IdleWatch:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._failed = pool, statistics.failed_allocations()
        self._timer: threading.Timer | None = None
        self._timed: tuple[int, float] | None = None

    def after_cell(self) -> list[str]:
        """Returns what to say."""
        pool = self._pool
        before, self._failed = self._failed, statistics.failed_allocations()
        ran_out = self._failed > before and pool.give_up_context()
        timeout = pool.options.idle_timeout
        # A thread keeps the time, since a plain cell that runs for hours needs the memory most.
        timed = (pool.uses, timeout) if pool.has_context else None
        if timed != self._timed:
            self._timed = timed
            if self._timer:
                self._timer.cancel()
            if timed and timeout:
                self._timer = threading.Timer(timeout, self._expire, [pool.uses])
                self._timer.daemon = True
                self._timer.start()
        return [note("idle-worker-ended")] if ran_out else []

    def _expire(self, uses: int) -> None:
        with self._pool.lock:
            if uses == self._pool.uses:
                self._pool.give_up_context()
