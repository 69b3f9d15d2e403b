"""The line that says what a slow guarded cell is waiting for."""

import sys
import time

from ipycudaguard.report.memory import size


class Progress:
    """One line on stderr, which appears when a step has taken longer than its `delay`."""

    def __init__(self) -> None:
        self._text, self._total, self._done = "", 0, 0
        self._since = self._drawn = time.monotonic()
        self._delay, self._width = 0.0, 0

    def step(self, text: str, total: int = 0, delay: float = 2.0) -> None:
        if delay != self._delay:
            self.clear()
        if not self._text:
            self._since = time.monotonic()
        self._text, self._total, self._done, self._delay = text, total, 0, delay

    def advance(self, count: int = 0) -> None:
        self._done += count
        now = time.monotonic()
        if self._text and now - self._since > self._delay and now - self._drawn > 0.25:
            amount = f", {size(self._done)}" if self._done else ""
            amount += f" of {size(self._total)}" if self._done and self._total else ""
            self._draw(f"{self._text}{amount} ({now - self._since:.0f} s)")

    def clear(self) -> None:
        # JupyterLab would show an erased line as an empty red band.
        if self._width:
            self._draw(f"{self._text}: done after {time.monotonic() - self._since:.0f} s", "\n")
        self._text, self._width = "", 0

    def _draw(self, text: str, end: str = "") -> None:
        self._drawn, self._width = time.monotonic(), max(self._width, len(text))
        sys.stderr.write(f"\r[cudaguard] {text:<{self._width}}{end}")
        sys.stderr.flush()
