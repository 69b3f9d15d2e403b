"""Calls back when the round of the training loop that holds an optimizer's step has ended.

Right after `step`, the scheduler and the counters still lag behind the weights.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ipycudaguard.introspection import is_a

Loop = ast.For | ast.AsyncFor | ast.While


class LoopEnd:
    def __init__(self, callback: Callable[[], None], cell_file: str) -> None:
        self._callback, self._cell_file = callback, cell_file
        self._frame: FrameType | None = None
        self._loop: Loop | None = None

    def await_from(self, frame: FrameType | None) -> None:
        """Watch the innermost loop around this frame, or with none, the cell's own line."""
        if sys.gettrace():  # This is waiting already, or a debugger has the thread.
            return
        while frame:
            self._loop = next((loop for loop in _loops(frame) if _trains(loop, frame)), None)
            is_cell = frame.f_code.co_filename == self._cell_file
            if self._loop or (is_cell and frame.f_code.co_name == "<module>"):
                self._frame, frame.f_trace = frame, self._on_event
                sys.settrace(_no_tracing)  # Python calls a frame's own function only with one set.
                return
            frame = frame.f_back

    def cancel(self) -> None:
        if self._frame:
            self._frame.f_trace = None
        self._frame = None
        if sys.gettrace() is _no_tracing:
            sys.settrace(None)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        loop, line = self._loop, frame.f_lineno
        if loop is None:
            ended, has_left = event != "exception", True
        else:
            # A one-line loop has no line to itself, but Python announces each of its rounds.
            head = range(loop.lineno, max(loop.body[0].lineno, loop.lineno + 1))
            ended = event == "line" and line in head
            has_left = event == "return" or not loop.lineno <= line <= (loop.end_lineno or line)
        if not (ended or has_left):
            return self._on_event
        self.cancel()
        if ended:
            self._callback()
        return None


def _no_tracing(frame: FrameType, event: str, arg: Any) -> None:
    return None


def _loops(frame: FrameType) -> list[Loop]:
    """The loops of the frame's own function that hold its line, the innermost first."""
    code, line = frame.f_code, frame.f_lineno
    own = {number for _, _, number in code.co_lines()}
    source = "".join(linecache.getlines(code.co_filename))
    return [
        loop
        for loop in _all_loops(source)
        if loop.lineno in own and loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or 0)
    ]


@functools.lru_cache(maxsize=64)
def _all_loops(source: str) -> list[Loop]:
    try:
        loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, Loop)]
    except SyntaxError:
        return []
    return sorted(loops, key=lambda loop: -loop.lineno)


def _trains(loop: Loop, frame: FrameType) -> bool:
    """A loop over several optimizers is only a part of one training step."""
    if isinstance(loop, ast.While):
        return True
    names = (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
    return not any(is_a(frame.f_locals.get(name), torch.optim.Optimizer) for name in names)
