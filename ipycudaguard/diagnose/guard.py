"""Turns the checks on, and turns a stopped launch into an exception with a report."""

from __future__ import annotations

import copyreg
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any, ClassVar, TypeVar, cast

import torch

from ipycudaguard.checks.demand import CHUNK
from ipycudaguard.checks.rule import Errors
from ipycudaguard.checks.wrapping import Fault, unchecked, wrapped
from ipycudaguard.diagnose import frames
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.stopped import Scene, explain
from ipycudaguard.report import GuardError, Report, latest

F = TypeVar("F", bound=Callable[..., Any])

# Each is told of every fault, while its tensors are as they were.
observers: list[Callable[[StoppedLaunch, Scene], None]] = []

_last_written: list[Report] = []


class _PerFault(type):
    """Each fault has a class of its own, which holds the report and is pickled with it.

    DataLoader and DataParallel keep only an exception's class and text, and raise a new one.
    """


class StoppedLaunch(GuardError, metaclass=_PerFault):
    """The report is written when first read, so that a fault that is handled costs little."""

    raises: ClassVar[Errors] = ()
    written: ClassVar[Report | None] = None
    scene: Scene | None = None

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)

    @property
    def report(self) -> Report:  # type: ignore[override]
        kind = type(self)
        if kind.written is None:
            assert self.scene is not None
            with unchecked():
                kind.written = explain(self.scene)
            self.scene = None
            _last_written[:] = [kind.written]
        return kind.written

    def __repr__(self) -> str:
        return f"GuardError({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return error_for, (self.report, self.raises)


def _error_class(raises: Errors, report: Report | None) -> type[StoppedLaunch]:
    members = {"raises": raises, "written": report, "__module__": "ipycudaguard"}
    return cast(type[StoppedLaunch], _PerFault("GuardError", (StoppedLaunch, *raises), members))


def error_for(report: Report | None, raises: Errors) -> StoppedLaunch:
    return _error_class(raises, report)()


def _reduce_class(kind: Any) -> Any:
    return "StoppedLaunch" if kind is StoppedLaunch else (_error_class, (kind.raises, kind.written))


copyreg.pickle(_PerFault, _reduce_class)


class checking:
    """Check launches within a block or a function. `scope` defaults to the caller's globals."""

    def __init__(self, scope: Scope | None = None) -> None:
        self._scope = scope or Scope(_callers_globals(), None)
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        entry = wrapped(functools.partial(_stop, self._scope, threading.get_ident()))
        entry.__enter__()
        self._entered.append(entry)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entered.pop().__exit__(None, None, None)
        # The tensors may change once the caller has control again, so the report is due now.
        report = find_report(error) if error else None
        if error and report and self._scope.filename is None:
            latest.put(report)
            for note in _details(report):
                if note not in getattr(error, "__notes__", ()):
                    error.add_note(note)

    def __call__(self, function: F) -> F:
        scope = self._scope

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with checking(scope):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def wait(*args: Any, **kwargs: Any) -> Any:
            with checking(scope):
                return await function(*args, **kwargs)

        @functools.wraps(function)
        def generate(*args: Any, **kwargs: Any) -> Any:
            with checking(scope):
                return (yield from function(*args, **kwargs))

        if inspect.iscoroutinefunction(function):
            return cast(F, wait)
        return cast(F, generate if inspect.isgeneratorfunction(function) else call)


def find_report(error: BaseException) -> Report | None:
    """The report of the fault that `error` is, or was raised from."""
    pending, visited = [error], set()
    while pending:
        link = pending.pop()
        if id(link) in visited:
            continue
        visited.add(id(link))
        if isinstance(link, GuardError):
            return link.report
        if isinstance(link, BaseExceptionGroup):
            pending += reversed(link.exceptions)
        if link.__cause__ is not None:
            pending.append(link.__cause__)
        # TorchScript's interpreter keeps only the text of an exception.
        text = link.args[0] if type(link) is RuntimeError and link.args else None
        for report in _last_written if isinstance(text, str) else ():
            if f"GuardError: {report.headline}" in str(text):
                return report
    return None


def _callers_globals() -> dict[str, Any]:
    frame: FrameType = sys._getframe()
    while frame.f_back and frames.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals


def current_stack(scope: Scope, owner: int | None = None) -> list[frames.Place]:
    """This thread's frames, beneath those of the thread that it works for."""
    own = frames.live(sys._getframe(1))  # with this frame in it, the list would be a cycle
    others = sys._current_frames()
    del others[threading.get_ident()]
    waiting = [f for f in others.values() if f.f_code.co_name == "_engine_run_backward"]
    outermost = own[0][0].f_code.co_name
    caller = others.get(owner or 0)
    if waiting and torch._C._current_graph_task_id() != -1 and outermost != "_bootstrap":
        caller = caller if caller in waiting else waiting[0]
    if owner == threading.get_ident():
        caller = None
    return frames.places([*frames.live(caller), *own], scope)


def _stop(scope: Scope, owner: int, fault: Fault) -> StoppedLaunch:
    tensor, node = fault.demand.tensor, torch._C._current_autograd_node()
    small = tensor.numel() <= CHUNK
    with unchecked():
        values = tensor.detach().to("cpu", copy=True) if small else tensor.detach()
    error = error_for(None, fault.raises)
    stack = current_stack(scope, owner)
    error.scene = Scene(fault, values, stack, scope)
    if node is not None:
        error.scene.backward, error.scene.sequence_nr = node.name(), node._sequence_nr()
    for observe in observers:
        observe(error, error.scene)
    if not small:
        _ = error.report  # too large to copy, so it is described before it can change
    return error


def _details(report: Report) -> list[str]:
    """What a script's traceback says beneath the headline."""
    lines = []
    if (offender := report.offender) and offender.examples:
        lines.append(
            f"{offender.name or 'The tensor'} has shape {offender.shape}. Bad values: "
            f"{offender.bad_count}, the first at {offender.examples[0].position}."
        )
    if report.loop:
        lines.append("With " + ", ".join(f"{k} = {v}" for k, v in report.loop.items()))
    for hint in report.hints:
        lines.append(f"Likely cause: {hint.cause}" + (f"\nTry: {hint.fix}" if hint.fix else ""))
    return lines
