"""Turns a stopped launch into an exception with a report."""

from __future__ import annotations

import copyreg
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, cast

from ipycudaguard.compat import cpython, pytorch
from ipycudaguard.diagnose import frames
from ipycudaguard.diagnose.exceptions import chain, summary
from ipycudaguard.diagnose.launch_report import FaultContext, explain
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import is_a
from ipycudaguard.log import log
from ipycudaguard.report import GuardError, Report
from ipycudaguard.report.messages import note
from ipycudaguard.rules.launch import Fault
from ipycudaguard.rules.requirement import CHUNK
from ipycudaguard.rules.rule import Errors
from ipycudaguard.rules.wrapping import unchecked

# Each is told of every fault, while its tensors are as they were.
observers: list[Callable[[StoppedLaunch, FaultContext], None]] = []

_last_written: list[Report] = []


class _PerFault(type):
    """Each fault has a class of its own, which holds the report and is pickled with it.

    DataLoader and DataParallel keep only an exception's class and text, and raise a new one.
    """


class StoppedLaunch(GuardError, metaclass=_PerFault):
    """The report is written when first read, so that a fault that is handled costs little."""

    raises: ClassVar[Errors] = ()
    written: ClassVar[Report | None] = None
    context: FaultContext | None = None
    # PyTorch's `AcceleratorError` has CUDA's number for the error. This one is cudaErrorAssert.
    error_code = 710

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)

    @property
    def report(self) -> Report:  # type: ignore[override]
        kind = type(self)
        if kind.written is None:
            assert self.context is not None
            with unchecked():
                kind.written = _report_on(self.context)
            self.context = None
            _last_written[:] = [kind.written]
        return kind.written

    @property
    def args(self) -> tuple[Any, ...]:
        """Handlers read the message from `args[0]`."""
        return super().args or (str(self),)

    @args.setter
    def args(self, values: tuple[Any, ...]) -> None:
        vars(BaseException)["args"].__set__(self, values)

    def __repr__(self) -> str:
        return f"GuardError({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return error_for, (self.report, self.raises)


def _report_on(context: FaultContext) -> Report:
    try:
        return explain(context)
    except Exception as error:  # the GPU may be full, or have died since
        log.warning("The report of a stopped launch failed.", exc_info=error)
        fault = context.fault
        headline = f"`{fault.op}` was given a bad value in its `{fault.requirement.argument}`"
        report = Report(fault.requirement.kind, headline, op=fault.op)
        frames.locate(report, context.stack, context.scope)
        report.notes.append(note("report-failed", reason=summary(error)))
        return report


def _error_class(raises: Errors, report: Report | None) -> type[StoppedLaunch]:
    members = {"raises": raises, "written": report, "__module__": "ipycudaguard"}
    return cast(type[StoppedLaunch], _PerFault("GuardError", (StoppedLaunch, *raises), members))


def error_for(report: Report | None, raises: Errors) -> StoppedLaunch:
    return _error_class(raises, report)()


def _reduce_class(kind: Any) -> Any:
    return "StoppedLaunch" if kind is StoppedLaunch else (_error_class, (kind.raises, kind.written))


copyreg.pickle(_PerFault, _reduce_class)


def find_report(error: BaseException) -> Report | None:
    """The report of the fault that `error` is, or was raised from."""
    for link in chain(error, links=("__cause__",)):
        if is_a(link, GuardError):
            return cast(Report, link.report)
        # TorchScript's interpreter keeps only the text of an exception.
        text = link.args[0] if type(link) is RuntimeError and link.args else None
        for report in _last_written if type(text) is str else ():
            if f"GuardError: {report.headline}" in str(text):
                return report
    return None


def current_stack(scope: Scope, owner: int | None = None) -> list[frames.FrameCopy]:
    """This thread's frames, beneath those of the thread that it works for."""
    own = frames.of_thread(sys._getframe(1))  # with this frame in it, the list would be a cycle
    others = cpython.current_frames()
    others.pop(threading.get_ident(), None)
    waiting = [f for f in others.values() if f.f_code.co_name == "_engine_run_backward"]
    outermost = own[0][0].f_code.co_name
    caller = others.get(owner or 0)
    in_backward = waiting and pytorch.in_backward() and outermost != "_bootstrap"
    if in_backward:
        caller = caller if caller in waiting else waiting[0]
    above, beneath = frames.copied(frames.of_thread(caller), scope), frames.copied(own, scope)
    for place in above:
        place.elsewhere = not in_backward
    return frames.from_the_cell([*above, *beneath], scope) or beneath


def stop(fault: Fault, stack: list[frames.FrameCopy], scope: Scope, pid: int) -> StoppedLaunch:
    """The error to raise for a fault. `pid` is the process in which the checks were turned on."""
    tensor, node = fault.requirement.tensor, pytorch.running_node()
    small = tensor.numel() <= CHUNK
    with unchecked():
        values = tensor.detach().to("cpu", copy=True) if small else tensor.detach()
    error = error_for(None, fault.raises)
    error.context = context = FaultContext(fault, values, stack, scope)
    if fault.frames:
        from ipycudaguard.diagnose.compiled import with_source_frames

        context.stack = with_source_frames(stack, fault)
    if node is not None:
        context.backward, context.sequence_nr = node
    elif (thread := threading.current_thread()) is not threading.main_thread():
        context.thread = thread.name
    for observe in observers:
        observe(error, context)
    if not small:
        _ = error.report  # too large to copy, so it is described before it can change
    if os.getpid() != pid:
        from ipycudaguard.diagnose import script

        if script.may_be_lost(error, stack):
            script.write_to_stderr(error.report)
    return error
