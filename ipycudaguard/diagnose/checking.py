"""Turns the checks on within a block or a function."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, TypeVar, cast

from ipycudaguard.compat import probe
from ipycudaguard.compat.loaders import recording
from ipycudaguard.diagnose import frames
from ipycudaguard.diagnose.checker import StoppedLaunch, current_stack, find_report, stop
from ipycudaguard.diagnose.decorator import decorated
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import latest
from ipycudaguard.report.traceback import details
from ipycudaguard.rules.launch import Fault
from ipycudaguard.rules.wrapping import Checks, wrapped

Watch = Callable[[Scope], AbstractContextManager[None]]
F = TypeVar("F", bound=Callable[..., Any])


class checking:
    """Check launches within a block or a function. `scope` defaults to the caller's globals."""

    # With False, it stops only what protection would. A recovery file may hold one without this.
    requested = True
    # What else to watch for within the block. A stored object may be older than this attribute.
    also: Watch | None = None

    def __init__(
        self, scope: Scope | None = None, remembers: bool = True, also: Watch | None = None
    ) -> None:
        self._scope, self._remembers = scope or Scope(_callers_globals(), None), remembers
        self.also = also
        self._entered: list[ExitStack] = []

    def __enter__(self) -> None:
        scope, owner, pid = self._scope, threading.get_ident(), os.getpid()

        def error_at(fault: Fault) -> StoppedLaunch:
            return stop(fault, current_stack(scope, owner), scope, pid)

        checks = Checks(error_at, self.requested, self._remembers)
        entry: AbstractContextManager[None] = wrapped(checks)
        try:
            entry.__enter__()
        except probe.CHANGED_API as error:
            probe.give_up("checking launches", error)
            entry = nullcontext()
        stack = ExitStack()
        stack.push(entry)
        stack.enter_context(recording())
        if self.also:
            stack.enter_context(self.also(scope))
        self._entered.append(stack)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered.pop().__exit__(None, None, None)
        # The tensors may change once the caller has control again, so the report is due now.
        report = None if error is None else find_report(error)
        if error is not None and report and self._scope.filename is None:
            latest.put(report)
            for line in details(report):
                if line not in getattr(error, "__notes__", ()):
                    error.add_note(line)

    def __call__(self, function: F) -> F:
        return cast(
            F, decorated(function, functools.partial(checking, self._scope, also=self.also))
        )


def _callers_globals() -> dict[str, Any]:
    frame: FrameType = sys._getframe()
    while frame.f_back and frames.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals
