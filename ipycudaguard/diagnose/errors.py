"""Reports for exceptions that no check raised: a dead context, or a replayed error."""

import os
from typing import Any

from ipycudaguard.compat import pytorch
from ipycudaguard.diagnose import editor, exceptions, frames, health
from ipycudaguard.diagnose.advice import ask
from ipycudaguard.diagnose.context import add_context
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.line_values import LineValue, add_line
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import Hint, Operand, Report
from ipycudaguard.report.messages import hint, note


def explain_device_error(error: BaseException, scope: Scope) -> Report:
    # Once the context is dead, clean-up code fails too. The earliest failure is the true one.
    links = exceptions.chain(error)
    first = next(
        (e for e in reversed(links) if exceptions.is_about_device(exceptions.plain_text(e))), error
    )
    trail = frames.of_traceback(first.__traceback__)
    if first is not error and trail:  # its traceback starts at the frame that caught it
        outer = frames.of_traceback(error.__traceback__)
        catcher = next((n for n, entry in enumerate(outer) if entry[0] is trail[0][0]), None)
        callers = frames.of_thread(trail[0][0].f_back) if catcher is None else outer[:catcher]
        trail = callers + trail
    stack = editor.renumbered(frames.places(trail, scope))

    sticky = exceptions.first_line(health.fatal_error() or first)
    headline = exceptions.sticky_meaning(sticky) or f"The GPU failed: {sticky}"
    report = Report("device", headline, message=sticky)
    add_line(report, stack, scope)
    cards = (t.device for t in report.tensors if t.device and t.device.startswith("cuda"))
    report.device = next(cards, "cuda")
    if stack and stack[-1].globals.get("__name__") == "torch.nn.functional":
        report.op = stack[-1].function
    if exceptions.first_line(first) != sticky:
        report.notes.append(note("symptom", said=exceptions.first_line(first)))
    if report.line is None:
        report.notes.append(note("after-last-line"))
    elif os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        report.notes.append(note("not-blocking"))
    return report


def operands_of_line(file: str, line: int, variables: dict[str, Any]) -> list[Operand]:
    stack, scope = [FrameCopy(file, line, "<module>", True, variables)], Scope(variables, file)
    add_line(report := Report("crash", ""), stack, scope)
    return report.tensors


def add_callers(report: Report, error: BaseException, scope: Scope) -> None:
    """Put the cell's frames above those of a report that another process has written."""
    beneath, inner_loops, module, report.loop = report.stack, report.loop, report.module, {}
    stack = frames.places(frames.of_traceback(error.__traceback__), scope)
    with pytorch.no_torch_function():
        add_context(report, editor.renumbered(stack), scope)
    report.loop |= inner_loops
    report.module = report.module or module
    report.stack += [frame for frame in beneath if frame not in report.stack]


def explain_error(error: BaseException, scope: Scope) -> Report:
    report = Report("error", exceptions.summary(error), message=exceptions.text(error) or None)
    stack = editor.renumbered(frames.places(frames.of_error(error), scope))
    values = add_line(report, stack, scope, tensors_only=False)
    report.hints = list(ask([_tuple_for_tensor], report, values, exceptions.first_line(error)))
    places = sorted({t.device for t in report.tensors if t.device and t.type == "Tensor"})
    report.device = places[-1] if places else None
    return report


def _tuple_for_tensor(values: list[LineValue], said: str) -> Hint | None:
    for name, function, value in values if "tuple" in said else ():
        if type(value) is tuple and any(other.name.startswith(f"{name}[0]") for other in values):
            code = "tuple-for-tensor/saved" if function.endswith("backward") else "tuple-for-tensor"
            return hint(code, f"({name},) = {name}" if len(value) == 1 else None, name=name)
    return None
